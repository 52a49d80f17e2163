"""Run a scheduler's own commands."""

import shutil
from dataclasses import dataclass

from outboard.errors import SchedulerFailed
from outboard.process import children

SECONDS = 60
BRIEF_SECONDS = 15  # For a question that we can do without.


@dataclass(frozen=True)
class NodeKind:
    queue: str | None  # None is any.
    cores: int
    gpus: dict[str, int]  # By type. One that has no name is under "".
    count: int = 1


def scheduler_here() -> str | None:
    """Slurm comes with a qsub of its own, so it is looked for first."""
    programs = (("slurm", "squeue"), ("pbs", "qstat"))
    return next((name for name, program in programs if shutil.which(program)), None)


def ask(*command: str) -> str:
    if not shutil.which(command[0]):
        raise SchedulerFailed(
            f"There is no {command[0]} here.", "Run this on the cluster's login node."
        )
    outcome = children.run_one(command, SECONDS)
    if outcome.exit_code is None:
        raise SchedulerFailed(
            f"{command[0]} gave no answer in {SECONDS} s.",
            "Look at the queue before you try again.",
        )
    if outcome.exit_code != 0:
        raise SchedulerFailed(f"{command[0]} refused: {outcome.output.strip()[-1000:]}")
    return outcome.output


def ask_briefly(*command: str) -> str:
    """Return nothing if it is missing, fails or is slow."""
    outcome = children.run_one(command, BRIEF_SECONDS, splits_output=True)
    return outcome.output if outcome.exit_code == 0 else ""
