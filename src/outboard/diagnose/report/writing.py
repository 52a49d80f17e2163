"""A problem report in Markdown, and the last failed run, which it is about by default."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
from typing import Any

import msgspec

from outboard import private, settings, stored
from outboard.diagnose.doctor.remote import check_configured_server, torch_version
from outboard.diagnose.report import quoting
from outboard.diagnose.report.masking import mask
from outboard.errors import BadSetting, printable
from outboard.explain.explanations import Explanation
from outboard.explain.lines import without_escapes
from outboard.gpus import survey
from outboard.units import size_text

FORMAT = stored.Format(json.loads, 1 << 20)
_LAST_FAILURE = "last-failure.json"


class ReportedRun(msgspec.Struct, frozen=True):
    command: str | None = None
    exit_code: int | None = None
    when: str | None = None
    diagnosis: Explanation | None = msgspec.field(default=None, name="told")
    tail: str = ""
    remote: dict[str, Any] = {}  # What the device noted at its exit: server and statistics.
    version: int = FORMAT.version


def tail_of(output: bytes, is_cut: bool) -> str:
    """A line that is cut may start in the middle of a secret, so it is dropped."""
    text = without_escapes(output).decode(errors="replace").replace("\r\n", "\n")
    return "\n".join(line.rpartition("\r")[2] for line in text.rstrip().split("\n")[is_cut:])


def _quoted(run: ReportedRun) -> ReportedRun:
    """Return it with only what a report needs, and that masked."""
    diagnosis = run.diagnosis and msgspec.structs.replace(
        run.diagnosis,
        text=run.diagnosis.text and "\n".join(map(quoting.of_line, run.diagnosis.text.split("\n"))),
        traceback=run.diagnosis.traceback and quoting.of_output(run.diagnosis.traceback),
    )
    command = run.command and quoting.of_command(run.command)
    run = msgspec.structs.replace(
        run, command=command, diagnosis=diagnosis, tail=quoting.of_output(run.tail)
    )
    return msgspec.convert(_masked(msgspec.to_builtins(run)), ReportedRun)


def remember(run: ReportedRun) -> None:
    with contextlib.suppress(OSError):
        folder = private.make_folder(settings.cache_folder())
        stored.write(folder / _LAST_FAILURE, msgspec.json.encode(_quoted(run)))


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_masked(key): _masked(item) for key, item in value.items()}
    return mask(value.encode(errors="replace").decode()) if isinstance(value, str) else value


def last_failure() -> ReportedRun:
    with contextlib.suppress(BadSetting):
        path = settings.cache_folder() / _LAST_FAILURE
        return FORMAT.read(path, lambda fields: msgspec.convert(fields, ReportedRun))
    return ReportedRun()


def write_report(run: ReportedRun) -> str:
    run = _quoted(run)
    diagnosis, facts = run.diagnosis, _masked(_facts(run))
    error = "No failure is known. Run `outboard report -- COMMAND`, or give `--log FILE`."
    if diagnosis:
        quoted = (
            f"\n\n{_fenced(diagnosis.traceback or diagnosis.text or '')}" if diagnosis.text else ""
        )
        error = f"Cause: {diagnosis.cause or 'none known'}. {diagnosis.summary}{quoted}"
    statistics = "\n".join(
        f"{name}: {value}" for name, value in run.remote.get("stats", {}).items()
    )
    ending = "" if run.exit_code is None else f"\n\nExit code {run.exit_code}, at {run.when}."
    sections = {
        "Setup": "\n".join(f"- **{name}:** {value}" for name, value in facts.items()),
        "Command": _fenced(run.command) + ending if run.command else "Write the command here.",
        "Error": error
        + (
            f"\n\nOf its last output, these lines tell of it:\n\n{_fenced(run.tail)}"
            if run.tail
            else ""
        ),
        "Statistics": _fenced(statistics)
        if statistics
        else "None: no run on a remote GPU is known.",
        "Reproducer": "```python\n# Put the shortest program that shows the problem here.\n```",
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    return printable(f"# Problem report\n{body}")


def _facts(run: ReportedRun) -> dict[str, str]:
    machine, server = survey.read(), run.remote.get("server")
    if not server and os.environ.get(settings.OPSERVER.name):
        shown = (
            c
            for c in check_configured_server()
            if c.status == "failed" or c.name in ("versions", "CUDA on the server")
        )
        server = " ".join(check.detail for check in shown if check.status != "skipped")
    gpus = (
        f"{gpu.name}, {size_text(gpu.total_bytes)}, {gpu.problem or 'answers'}"
        for gpu in machine.gpus
    )
    variables = (f"`{each}`" for each in quoting.of_variables(os.environ))
    return {
        "Backend": "rgpu, a remote GPU" if server else "this machine",
        "Client": f"outboard {importlib.metadata.version('outboard')}, torch "
        f"{torch_version() or 'missing'}, Python {platform.python_version()}, "
        f"{platform.platform()}",
        "Server": server or "none",
        "GPUs here": "; ".join(gpus) or "none",
        "Driver here": f"{machine.driver}, CUDA {machine.cuda}"
        if machine.driver
        else f"none. {machine.problem}",
        "Variables": " ".join(variables) or "none",
    }


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
