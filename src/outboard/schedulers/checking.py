"""Find the usual mistakes in a job script."""

import re
from collections.abc import Iterator

import msgspec

from outboard.schedulers.reading import Script
from outboard.schedulers.request import objections
from outboard.schedulers.sites import Site

_TORCHRUN = r"\btorchrun\b|torch\.distributed\.(run|launch)"
_OWN_RANKS = rf"{_TORCHRUN}|accelerate launch|\bdeepspeed |fabric run"
_LAUNCHER = r"\b(srun|mpiexec|mpirun|aprun|pbsdsh|pdsh|ssh|deepspeed)\b|outboard launch"
_BARE_PYTHON = r"(?<![\w/.$-])(python[\d.]*|torchrun|accelerate|deepspeed|outboard)\s"
_ACTIVATION = (
    r"\bactivate\b|\b(conda|mamba|micromamba|uv|poetry|pixi|pipenv) run|\b(apptainer|singularity) "
    r"|--container"
    r"|\bworkon |PATH=\S*/bin|\b(module (load|add)|ml) .*(?i:torch|python)"
)
_MODULE_SETUP = (
    r"(source|\.) +\S*(modules?\.sh|lmod\S*|init/(ba)?sh|/etc/profile|bashrc|bash_profile)"
)
_CONDA_SETUP = (
    r"conda\.sh|shell\.\w+ hook|bin/activate|bashrc|(module (load|add)|ml) .*(?i:conda|forge|mamba)"
)


class Mistake(msgspec.Struct, frozen=True):
    id: str
    line: int | None
    problem: str
    remedy: str
    is_certain: bool = True  # If not, it works at some sites.


def check_script(script: Script, site: Site | None) -> list[Mistake]:
    found = [*_form(script), *_setup(script), *_ranks(script)]
    if site and site.scheduler == script.scheduler:
        remedy = "Change the directives."
        found += [
            Mistake("site-limit", None, text, remedy) for text in objections(script.request, site)
        ]
    return sorted(found, key=lambda mistake: mistake.line or 0)


def _form(script: Script) -> Iterator[Mistake]:
    data = script.data
    if b"\r" in data:
        line = data.count(b"\n", 0, data.index(b"\r")) + 1
        yield Mistake(
            "crlf",
            line,
            "It has Windows line endings (CRLF), which the shell takes for text.",
            "Run `dos2unix` on it.",
        )
    if not data.startswith(b"#!"):
        problem = (
            "It does not start with #!. There may be an empty line or a byte order mark first."
        )
        yield Mistake(
            "no-shebang",
            1,
            problem,
            "Save it as plain UTF-8, and start it with `#!/bin/bash -l`.",
            script.scheduler != "pbs",
        )
    if not script.scheduler:
        yield Mistake(
            "no-directives",
            None,
            "It has no #PBS or #SBATCH lines.",
            "`outboard job new` writes them.",
            False,
        )
    for line in script.late[:10]:
        problem = "This directive comes after the first command, or is indented, so it is ignored."
        yield Mistake("late-directive", line, problem, "Move it up, above every command.")
    if dash := re.search(rb"(?m)^#(PBS|SBATCH) +\xe2\x80", data):
        line = data.count(b"\n", 0, dash.start()) + 1
        yield Mistake(
            "typographic-dash",
            line,
            "This option starts with a typographic dash.",
            "Type the hyphens again.",
        )


def _first(script: Script, pattern: str) -> int | None:
    commands = (
        (line, text)
        for line, text in script.commands
        if not re.match(r"(echo|printf|which) [^;&|]*$", text)
    )
    return next((line for line, text in commands if re.search(pattern, text)), None)


def _lacks(script: Script, use: str, preparation: str) -> int | None:
    """Return the line of the first use, if nothing has prepared for it."""
    used, prepared = _first(script, use), _first(script, preparation)
    return used if used and not (prepared and prepared <= used) else None


def _setup(script: Script) -> Iterator[Mistake]:
    is_login = re.match(rb".{0,3}#![^\n]*\s(-\w*l\w*|--login)\b", script.data)
    if not is_login and (line := _lacks(script, r"(^|[;&] *)(module|ml) ", _MODULE_SETUP)):
        problem = "It uses `module`, which a batch shell may not have: nothing has set it up."
        yield Mistake(
            "module-not-set-up", line, problem, "Start the script with `#!/bin/bash -l`.", False
        )
    if not is_login and (line := _lacks(script, r"\bconda activate\b", _CONDA_SETUP)):
        problem = "`conda activate` fails in a batch shell until conda is set up."
        yield Mistake(
            "conda-not-set-up",
            line,
            problem,
            'Put `eval "$(conda shell.bash hook)"` before it.',
            False,
        )
    if line := _lacks(script, _BARE_PYTHON, _ACTIVATION):
        problem = "No environment is activated before Python runs, so it may not find torch."
        yield Mistake(
            "no-environment",
            line,
            problem,
            "Add `conda activate NAME` or `source VENV/bin/activate`.",
            False,
        )
    if line := _first(script, r"\bNCCL_TIMEOUT="):
        yield Mistake(
            "unread-variable",
            line,
            "Nothing reads NCCL_TIMEOUT.",
            "Give `timeout=` to `init_distributed`.",
            False,
        )


def _flag(command: str, names: str) -> int | None:
    found = re.search(rf"(?<!\S)(?:{names})[= ]*(\d{{1,7}})(?!\S)", command)
    return int(found[1]) if found else None


def _ranks(script: Script) -> Iterator[Mistake]:
    nodes, gpus = script.request.nodes or 1, script.request.gpus_per_node
    if (
        "gpus-per-task" in script.options
        and script.number("gpus-per-task") == 1
        and script.text("gpu-bind") != "none"
    ):
        problem = "--gpus-per-task hides the other GPUs from each rank, which can break NCCL."
        yield Mistake(
            "gpus-per-task",
            script.options["gpus-per-task"][0],
            problem,
            "Use --gpus-per-node, or add --gpu-bind=none.",
            False,
        )
    if nodes > 1 and not _first(script, _LAUNCHER):
        problem = (
            f"It asks for {nodes} nodes, but with no srun or mpiexec it runs only on the first."
        )
        yield Mistake(
            "no-launcher",
            _first(script, _BARE_PYTHON),
            problem,
            "Start the program with `outboard launch`.",
        )
    if "$" in (script.text("nodes", "select") or "") or (
        script.scheduler == "pbs" and not script.request.nodes
    ):
        return
    for line, command in script.commands:
        ranks = _ranks_started(script, command, nodes)
        if gpus and ranks and ranks != nodes * gpus:
            problem = (
                f"It starts {ranks} rank(s), and the job has {nodes * gpus} GPU(s): {nodes} "
                f"node(s) with {gpus}."
            )
            remedy = "Start one rank for each GPU. `outboard launch SCRIPT` counts them."
            yield Mistake("ranks-and-gpus", line, problem, remedy, ranks > nodes * gpus)


def _ranks_started(script: Script, command: str, nodes: int) -> int | None:
    """Return None if it starts no training, or the number is not plain."""
    if "outboard launch" in command:
        each = _flag(command, "--gpus-per-node")
        return each and each * (_flag(command, "--nodes") or nodes)
    outer = re.search(r"\b(srun|mpiexec|mpirun)\b((?!python|torchrun|\.py).)*", command)
    if not re.search(rf"python|\.py\b|{_OWN_RANKS}", command):
        return None
    copies: int | None = 1
    if outer:
        flags = outer[0]
        each = _flag(flags, "--ntasks-per-node|--?ppn|--?npernode")
        copies = _flag(flags, "--ntasks|--?np|-n") or (
            each and each * (_flag(flags, "--nodes|-N") or nodes)
        )
        if not copies and "$" not in flags:
            each = script.number("ntasks-per-node", "mpiprocs", "ppn")
            copies = script.number("ntasks") or (each or 1) * nodes
    if re.search(_TORCHRUN, command):
        inner = _flag(command, "--nproc[-_]per[-_]node") if "nproc" in command else 1
        return copies and inner and copies * inner
    # One plain Python may well drive several GPUs itself.
    return copies if outer and not re.search(_OWN_RANKS, command) else None
