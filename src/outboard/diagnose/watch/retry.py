"""Decide whether another GPU can help a job that failed, and choose it."""

import os
from dataclasses import dataclass

from outboard.explain.causes import CAUSES
from outboard.explain.explanations import Explanation, of_cause, placed
from outboard.explain.memory import LARGE_SHARE
from outboard.gpus import allocation, survey
from outboard.gpus.records import Gpu
from outboard.leases.withheld import withheld

MAX_RETRIES = 3


@dataclass(frozen=True)
class Move:
    count: int  # How many the job had.
    gpus: list[Gpu]  # Empty if too few work.
    spare: list[Gpu]
    unfit: list[Gpu]


def gpus_used(gpus: tuple[Gpu, ...], variables: dict[str, str], ranks: int | None) -> list[Gpu]:
    """With no mask, a program takes the first GPU, or one for each rank. None ranks takes all."""
    shown = survey.visible(gpus, variables)
    return shown if allocation.MASK in {**os.environ, **variables} else shown[:ranks]


def with_this_machine(
    diagnosis: Explanation, variables: dict[str, str], ranks: int | None
) -> Explanation:
    """Running out of memory while making a context gives no numbers. The machine has them."""
    if diagnosis.cause == "gpu-held-by-others" or (
        diagnosis.cause == "cuda-oom" and not diagnosis.memory
    ):
        for gpu in gpus_used(survey.read().gpus, variables, ranks):
            total, free = gpu.total_bytes or 0, gpu.free_bytes or 0
            if total and (diagnosis.cause != "cuda-oom" or free < LARGE_SHARE * total):
                holders = "; ".join(map(str, gpu.holders[:5])) or "a process that is not visible"
                return placed(
                    of_cause("gpu-held-by-others", f"GPU {gpu.index} is held by {holders}."),
                    diagnosis,
                )
    return diagnosis


def choose(
    diagnosis: Explanation, variables: dict[str, str], ranks: int | None, failed: set[int]
) -> Move | None:
    """Return None if no GPU can help. `failed` gathers the indices of those that were tried."""
    if not (diagnosis.cause and CAUSES[diagnosis.cause].is_of_one_gpu):
        return None
    needed_bytes = (
        diagnosis.memory.own_bytes + diagnosis.memory.asked_bytes if diagnosis.memory else 0
    )
    machine = survey.survey(withheld(), max(needed_bytes, survey.MIN_FREE_BYTES))
    used = gpus_used(machine.gpus, variables, ranks)
    # Blame the job's GPUs that now fail a check. If all pass, blame all.
    failed.update(gpu.index for gpu in [gpu for gpu in used if not gpu.works] or used)
    fit = [gpu for gpu in machine.gpus if gpu.works and gpu.index not in failed]
    fit.sort(key=lambda gpu: (gpu not in used, -(gpu.free_bytes or 0)))
    count, unfit = len(used) or ranks or 1, [gpu for gpu in machine.gpus if gpu not in fit]
    taken = count if len(fit) >= count else 0
    return Move(count, fit[:taken], fit[taken:], unfit)
