"""Find the usual mistakes in a job script. Whatever could work at some site is only a note."""

import re
from collections.abc import Iterator
from pathlib import Path

from outboard.schedulers import fitting, starts
from outboard.schedulers.findings import Finding, Mistake, Note, Review
from outboard.schedulers.reading import Script
from outboard.schedulers.request import objections
from outboard.schedulers.sites import Site

_MAX_ALIKE = 10
_SOURCING = r"(^|[;&|] *|then )(source|\.) "
_ACTIVATION = (
    rf"{_SOURCING}|\bactivate\b|\b(conda|mamba|micromamba|uv|poetry|pixi|pipenv) run|\beval "
    r"|\b(apptainer|singularity|shifter|enroot|podman\S*|docker|uenv|spack) |--container|\bworkon "
    r"|\bPATH=|\b(module (load|add|restore)|ml) "
)
_CONDA_SETUP = rf"{_SOURCING}|\beval |\b(module (load|add|restore)|ml) "
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_ODD_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u3000]")
_ODD_DASH = re.compile("(?<!\\S)[\u2010-\u2015\u2212]-?[A-Za-z]")


def check_script(script: Script, site: Site | None, file: Path | None = None) -> Review:
    """Given its file, ask the scheduler too, if that is here."""
    found = [*_form(script), *_typing(script), *_setup(script), *starts.check(script)]
    if site and site.scheduler == script.scheduler:
        remedy = "Change the directives."
        found += [Mistake("site-limit", None, t, remedy) for t in objections(script.request, site)]
    if file:
        may_try = not any(isinstance(each, Mistake) for each in found)
        found += fitting.check(script, file, may_try)
    found.sort(key=lambda each: each.line or 0)
    return Review(
        [each for each in found if isinstance(each, Mistake)],
        [each for each in found if isinstance(each, Note)],
    )


def _form(script: Script) -> Iterator[Finding]:
    data = script.data
    if b"\r" in data:
        line = data.count(b"\n", 0, data.index(b"\r")) + 1
        problem = "It has Windows line endings (CRLF), which the shell takes for text."
        yield Mistake("crlf", line, problem, "Run `dos2unix` on it.")
    if not data.startswith(b"#!"):
        kind = Note if script.scheduler == "pbs" else Mistake  # PBS then takes the user's shell.
        problem = "It does not start with #!. An empty line or a byte order mark may come first."
        remedy = "Save it as plain UTF-8, and start it with `#!/bin/bash -l`."
        yield kind("no-shebang", 1, problem, remedy)
    if not script.scheduler:
        problem = "It has no #PBS or #SBATCH lines."
        yield Note("no-directives", None, problem, "`outboard job new` writes them.")
    for line in script.late[:_MAX_ALIKE]:
        problem = "This directive comes after the first command, or is indented, so it is ignored."
        yield Mistake("late-directive", line, problem, "Move it up, above every command.")


def _typing(script: Script) -> Iterator[Finding]:
    """Find what a web page or a word processor put there. In a message or a comment it is text."""
    directives = [(n, re.sub(r"(?<=.)\s#.*", "", text)) for n, text in script.directives]
    lines = [(n, _QUOTED.sub("", text)) for n, text in (*directives, *script.commands)]
    lines = [(n, text) for n, text in lines if not re.match("(echo|printf) ", text)]
    for pattern, name, what, remedy in (
        (_ODD_SPACE, "no-break-space", "a no-break space, which parts no words", "space"),
        (_ODD_DASH, "typographic-dash", "an option that starts with a typographic dash", "hyphens"),
    ):
        for line in [n for n, text in lines if pattern.search(text)][:_MAX_ALIKE]:
            yield Mistake(name, line, f"This has {what}.", f"Type the {remedy} again.")


def _lacks(script: Script, use: str, preparation: str) -> int | None:
    """Return the line of the first use, if nothing has prepared for it."""
    used, prepared = script.first(use), script.first(preparation)
    return used if used and not (prepared and prepared <= used) else None


def _setup(script: Script) -> Iterator[Finding]:
    is_login = re.match(rb".{0,3}#![^\n]*\s(-\w*l\w*|--login)\b", script.data)
    # Slurm passes on the submitting shell's variables, and with them its `module`.
    is_bare = script.scheduler == "pbs" or (script.text("export") or "ALL").upper() == "NONE"
    if is_bare and not is_login and (line := _lacks(script, r"(^|[;&] *)(module|ml) ", _SOURCING)):
        problem = "It uses `module`, which at some sites only a login shell has."
        yield Note("module-not-set-up", line, problem, "Start the script with `#!/bin/bash -l`.")
    if not is_login and (line := _lacks(script, r"\bconda activate\b", _CONDA_SETUP)):
        problem = "`conda activate` fails in a batch shell, unless the site has set conda up."
        remedy = 'Put `eval "$(conda shell.bash hook)"` before it.'
        yield Note("conda-not-set-up", line, problem, remedy)
    if not script.text("container-image", "container", "image", "uenv") and (
        line := _lacks(script, starts.BARE_PYTHON, _ACTIVATION)
    ):
        problem = "No environment is activated before Python runs, so it may not find torch."
        remedy = "Add `conda activate NAME` or `source VENV/bin/activate`."
        yield Note("no-environment", line, problem, remedy)
    if line := script.first(r"\bNCCL_TIMEOUT="):
        problem = "Neither PyTorch nor NCCL reads NCCL_TIMEOUT."
        yield Note("unread-variable", line, problem, "Give `timeout=` to `init_distributed`.")
