"""Run a scheduler's own commands."""

import contextlib
import contextvars
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from outboard.errors import SchedulerFailed
from outboard.process import children

SECONDS = 60
BRIEF_SECONDS = 15  # For a question that we can do without.
_MISSING = 127
Run = Callable[[Sequence[str], float], children.Outcome]

_elsewhere = contextvars.ContextVar[tuple[str, Run] | None]("elsewhere", default=None)


@dataclass(frozen=True)
class NodeKind:
    queue: str | None  # None is any.
    cores: int
    gpus: dict[str, int]  # By type. One that has no name is under "".
    count: int = 1


@contextlib.contextmanager
def elsewhere(scheduler: str, run: Run) -> Iterator[None]:
    """Inside this, "here" is another host, on which `run` runs commands."""
    before = _elsewhere.set((scheduler, run))
    try:
        yield
    finally:
        _elsewhere.reset(before)


def _run(command: Sequence[str], seconds: float) -> children.Outcome:
    if there := _elsewhere.get():
        return there[1](command, seconds)
    return children.run_one(command, seconds, splits_output=True)


def scheduler_here() -> str | None:
    """Slurm comes with a qsub of its own, so it is looked for first."""
    if there := _elsewhere.get():
        return there[0]
    programs = (("slurm", "squeue"), ("pbs", "qstat"))
    return next((name for name, program in programs if shutil.which(program)), None)


def ask(*command: str) -> str:
    outcome = _run(command, SECONDS)
    if outcome.exit_code == _MISSING:
        raise SchedulerFailed(
            f"There is no {command[0]} here.", "Run this on the cluster's login node."
        )
    if outcome.exit_code is None:
        raise SchedulerFailed(
            f"{command[0]} gave no answer in {SECONDS} s.",
            "Look at the queue before you try again.",
        )
    if outcome.exit_code != 0:
        said = (outcome.output + outcome.errors).strip()[-1000:]
        raise SchedulerFailed(f"{command[0]} refused: {said}")
    return outcome.output


def ask_briefly(*command: str) -> str:
    """Return nothing if it is missing, fails or is slow."""
    outcome = _run(command, BRIEF_SECONDS)
    return outcome.output if outcome.exit_code == 0 else ""
