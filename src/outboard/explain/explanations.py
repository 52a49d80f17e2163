"""Name the first real cause in logs, with its remedy."""

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from outboard.explain import logs, remedies, unrecognised
from outboard.explain.causes import CAUSES
from outboard.explain.evidence import Evidence
from outboard.explain.memory import Figures, advise
from outboard.explain.precedence import first_failure, with_kinds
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
    found = with_kinds(first_failure(findings.all()), findings.by_kind) or findings.first_error
    if found is None:
        summary = "No known cause of failure is in this log. If the job did fail, "
        return Explanation(None, summary + unrecognised.WHOLE_LOG)
    if found.cause is None:
        summary = unrecognised.summary_of(found.text, found.traceback)
        diagnosis = Explanation(None, summary, traceback=found.traceback or None)
    else:
        diagnosis = _of_sign(found)
    text = found.text.strip(" \t│|")
    if len(text) > MAX_QUOTED_CHARS:
        text = text[:MAX_QUOTED_CHARS] + "…"
    return msgspec.structs.replace(
        diagnosis, file=found.file, line=found.line, rank=found.rank, text=text
    )


def _of_sign(found: Evidence) -> Explanation:
    cause = found.cause
    assert cause
    detail, steps = advise(found.figures, cause) if found.figures else ("", cause.remedies)
    summary, steps = remedies.fitted(cause.id, steps, found.surroundings)
    summary = f"{summary or cause.summary} {detail}".strip()
    return Explanation(cause.id, summary, cause.fault, cause.retry, steps, memory=found.figures)
