"""Check this machine's own GPUs, from the driver up to an all-reduce."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from outboard.diagnose.doctor import frameworks
from outboard.diagnose.doctor.checks import Check, failed, passed, skipped, warning
from outboard.diagnose.doctor.system import check_system
from outboard.gpus import allocation, survey
from outboard.gpus.records import Gpu, Machine
from outboard.leases.withheld import withheld
from outboard.units import size_text

FRAMEWORK_SECONDS = 120.0  # The first import from a network disk is slow.
_NOT_A_FAULT = ("gpu-held-by-others", "no-visible-gpu")


@dataclass
class Setup:
    """What the checks have found out, for comparing one node with another."""

    torch: str = "none"  # Its version, with those of its CUDA libraries.
    driver: str = "none"
    can_use_nccl: bool = False


def check_machine(
    is_needed: bool, seconds: float | None, setup: Setup | None = None
) -> Iterator[Check]:
    """A machine that uses a remote GPU does not need one of its own. This fills in `setup`."""
    setup = setup or Setup()
    driver_seconds, seconds = seconds or survey.SECONDS, seconds or FRAMEWORK_SECONDS
    torch_check, torch = frameworks.describe_torch(seconds)
    setup.torch = frameworks.versions_of(torch) if torch else setup.torch
    if not is_needed:
        yield skipped(
            "local GPU", "A remote GPU is set up, so none is needed. `outboard gpus` tests them."
        )
        yield torch_check
        return
    machine = survey.survey(withheld(), seconds=driver_seconds)
    usable: list[Gpu] = []
    if machine.cause:
        yield failed("driver", machine.cause, machine.problem or "")
    else:
        setup.driver = machine.driver or "n/a"
        yield passed("driver", f"{setup.driver}, for CUDA up to {machine.cuda or 'n/a'}")
        shown = survey.visible(machine.gpus)
        usable = [gpu for gpu in shown if gpu.works]
        yield _check_mask(machine, shown)
        yield from (_check_gpu(gpu, gpu in shown, bool(usable)) for gpu in machine.gpus)
    yield torch_check
    lacking = "No GPU works." if not usable else "It needs a torch that works."
    build = frameworks.check_build(torch, machine, usable) if torch and usable else None
    yield build or skipped("torch build", lacking)
    computed = []
    if build and build.status != "failed":
        computed = list(frameworks.check_computing(usable, seconds))
    yield from computed or [skipped("computation", lacking)]
    right = [gpu for gpu, check in zip(usable, computed, strict=False) if check.status == "passed"]
    setup.can_use_nccl = bool(right and torch and torch["nccl"])
    if len(right) > 1 and setup.can_use_nccl:
        yield frameworks.check_all_reduce(right, seconds)
        yield frameworks.check_peer_copies(right, seconds)
    else:
        yield skipped("all-reduce", "It needs NCCL, and two GPUs that compute.")
    yield frameworks.check_tensorflow(bool(usable), seconds)
    yield from check_system()


def _check_mask(machine: Machine, shown: list[Gpu]) -> Check:
    name, mask = allocation.MASK, os.environ.get(allocation.MASK)
    if mask is None:
        return passed(name, "It is not set, so every GPU is visible.")
    if shown and len(shown) == len(allocation.entries_of(mask)):
        return passed(name, f"It shows GPU {', '.join(str(gpu.index) for gpu in shown)}.")
    detail = f"{name} is {mask[:200]!r}, which shows {len(shown)} of {len(machine.gpus)} GPU(s)."
    working = allocation.variables_for([gpu for gpu in machine.gpus if gpu.works])[name]
    remedy = f"Unset it, or set it to {working}." if working else "Ask the scheduler for a GPU."
    return (warning if shown else failed)(name, "no-visible-gpu", detail, remedy)


def _check_gpu(gpu: Gpu, is_shown: bool, has_another: bool) -> Check:
    name = f"GPU {gpu.index}"
    if gpu.cause is None:
        return passed(
            name, f"{gpu.name}, {size_text(gpu.free_bytes)} of {size_text(gpu.total_bytes)} free"
        )
    holders = "".join(f" Held by {holder}." for holder in gpu.holders[:5])
    # CUDA hides a lost GPU itself, so only a mask can put one out of the way.
    is_ours = is_shown or allocation.MASK not in os.environ
    matters = is_ours and not (gpu.cause in _NOT_A_FAULT and has_another)
    return (failed if matters else warning)(
        name, gpu.cause, f"GPU {gpu.index}: {gpu.problem}.{holders}"
    )
