"""Name the first real cause in logs, with its remedy."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from outboard.explain import logs
from outboard.explain.causes import CAUSES
from outboard.explain.memory import Figures, advise
from outboard.explain.precedence import first_failure
from outboard.explain.scanner import Findings, Scanner

MAX_QUOTED_CHARS = 600


class Explanation(msgspec.Struct, frozen=True):
    """Its fields are those of `outboard explain --json`."""

    cause: str | None
    summary: str
    fault: str | None = None
    retry: str | None = None
    remedies: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None
    rank: int | None = None
    text: str | None = None
    memory: Figures | None = None
    traceback: str | None = None


def explain_files(paths: Sequence[Path], warn: Callable[[str], None]) -> Explanation:
    findings = Findings()
    for path in logs.files_of(paths):
        scanner = Scanner(findings, str(path).encode(errors="replace").decode())
        for block in logs.blocks_of(path, warn):
            scanner.feed(block)
        scanner.finish()
    return conclude(findings)


def explain_text(text: str) -> Explanation:
    findings = Findings()
    scanner = Scanner(findings, "-")
    scanner.feed(text.encode(errors="replace"))
    scanner.finish()
    return conclude(findings)


def of_cause(name: str, detail: str = "") -> Explanation:
    cause = CAUSES[name]
    summary = f"{cause.summary} {detail}".strip()
    return Explanation(cause.id, summary, cause.fault, cause.retry, cause.remedies)


def with_exit_code(diagnosis: Explanation, exit_code: int) -> Explanation:
    """A process that a signal kills prints nothing. The code is as a shell gives it."""
    if exit_code <= 128 or diagnosis.cause:
        return diagnosis
    cause = explain_text(f"exit code {128 - exit_code}").cause
    return of_cause(cause, f"It died of signal {exit_code - 128}.") if cause else diagnosis


def placed(diagnosis: Explanation, like: Explanation) -> Explanation:
    fields = ("file", "line", "rank", "text", "memory")
    return msgspec.structs.replace(diagnosis, **{name: getattr(like, name) for name in fields})


def conclude(findings: Findings) -> Explanation:
    found = first_failure(findings.all())
    if found is None:
        return Explanation(
            None,
            "No known cause of failure is in this log. If the job did fail, give the whole log, "
            "with stderr and every rank: a launcher's last lines say only that a process ended.",
        )
    if found.cause is None:
        summary = (
            "The first failure is an error in the program itself, not in the GPU or its setup."
        )
        diagnosis = Explanation(None, summary, traceback=found.traceback)
    elif found.figures:
        detail, remedies = advise(found.figures, found.cause)
        diagnosis = msgspec.structs.replace(
            of_cause(found.cause.id, detail), remedies=remedies, memory=found.figures
        )
    else:
        diagnosis = of_cause(found.cause.id)
    text = found.text.strip(" \t│|")
    if len(text) > MAX_QUOTED_CHARS:
        text = text[:MAX_QUOTED_CHARS] + "…"
    return msgspec.structs.replace(
        diagnosis, file=found.file, line=found.line, rank=found.rank, text=text
    )
