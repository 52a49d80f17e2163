"""A check's result, and the verdict on a list of them. These are public as JSON."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from outboard.explain.causes import CAUSES
from outboard.explain.explanations import explain_text
from outboard.process.children import Outcome


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    detail: str
    cause: str | None = None
    remedies: tuple[str, ...] = ()


class Verdict(msgspec.Struct, frozen=True):
    ok: bool
    verdict: str
    cause: str | None
    remedies: tuple[str, ...]
    checks: tuple[Check, ...]


def passed(name: str, detail: str) -> Check:
    return Check(name, "passed", detail)


def skipped(name: str, reason: str) -> Check:
    return Check(name, "skipped", reason)


def failed(name: str, cause: str, detail: str, *remedies: str) -> Check:
    """Remedies that fit this machine take the place of the cause's own."""
    return Check(name, "failed", detail, cause, remedies or CAUSES[cause].remedies)


def warning(name: str, cause: str, detail: str, *remedies: str) -> Check:
    return Check(name, "warning", detail, cause, remedies or CAUSES[cause].remedies)


def of_child(name: str, outcome: Outcome, if_hung: str, otherwise: str) -> Check:
    """The check that a child failed, with the cause that its output shows."""
    diagnosis = explain_text(outcome.output)
    if outcome.exit_code is None:
        return failed(name, if_hung, "It did not end within its time limit.")
    last = (outcome.output.strip().splitlines() or [f"It died, with {outcome.exit_code}."])[-1]
    cause = diagnosis.cause or ("native-crash" if outcome.exit_code < 0 else otherwise)
    return failed(name, cause, diagnosis.text or last[:300])


def verdict_on(checks: Sequence[Check], if_fine: str) -> Verdict:
    """Checks run from the ground up, so the first failure is the one to fix."""
    if first := next((check for check in checks if check.status == "failed"), None):
        summary = CAUSES[first.cause].summary if first.cause in CAUSES else ""
        return Verdict(
            False, f"{summary} {first.detail}", first.cause, first.remedies, tuple(checks)
        )
    return Verdict(True, if_fine, None, (), tuple(checks))
