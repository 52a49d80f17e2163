"""Which GPUs a mask names, and which of them a scheduler has given this job."""

import itertools
from collections.abc import Mapping, Sequence

from outboard import settings
from outboard.errors import printable
from outboard.gpus.records import Gpu

MASK, LEASE = settings.GPU_MASK, settings.LEASE.name
MAX_MASK_CHARS = 4096
_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "FLUX_JOB_ID",
    "SGE_TASK_ID",
    "_CONDOR_SLOT",
)


def entries_of(mask: str) -> list[str]:
    return [entry.strip() for entry in mask[:MAX_MASK_CHARS].split(",") if entry.strip()]


def indices_in(mask: str, gpus: int) -> tuple[int, ...]:
    """As in CUDA, the list ends at the first entry that is no GPU, and a repeat voids it."""
    names = [str(index) for index in range(gpus)]
    given = map(str.strip, mask[:MAX_MASK_CHARS].split(","))
    entries = (entry.lstrip("0") or entry[:1] for entry in given)
    picked = tuple(map(int, itertools.takewhile(names.__contains__, entries)))
    return picked if len(set(picked)) == len(picked) else ()


def ignored(mask: str, gpus: int) -> str:
    """Return the warning for a program whose mask leaves it none of its remote GPUs."""
    return printable(
        f"Warning: {MASK}={mask[:100]!r} is ignored, because it leaves none of the program's "
        f"{gpus} GPU(s). To use the CPU, run the program without outboard."
    )


def named_by(mask: str | None, gpus: Sequence[Gpu]) -> list[Gpu]:
    """As CUDA does, stop at the first entry that names none. Indices are taken as NVML's."""
    if mask is None:
        return list(gpus)
    named: list[Gpu] = []
    for entry in entries_of(mask):
        if entry.startswith("MIG-"):
            return named + [gpu for gpu in gpus if _holds(gpu, entry)][:1]
        fitting = [
            gpu
            for gpu in gpus
            if entry == str(gpu.index)
            or (entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry))
        ]
        if len(fitting) != 1:
            break
        if fitting[0] in named:
            return []
        named += fitting
    return named


def _holds(gpu: Gpu, instance: str) -> bool:
    """Before driver 470, an instance was named MIG-GPU-<uuid>/<number>/<number>."""
    is_own = any(each.uuid.startswith(instance) for each in gpu.instances)
    return is_own or instance.startswith(f"MIG-{gpu.uuid}/")


def job_of(variables: Mapping[str, str]) -> dict[str, str]:
    """Return what tells a job or a lease from others. Outside one, that is nothing."""
    return {name: variables[name] for name in (LEASE, *_JOB_VARIABLES) if name in variables}


def allocated(gpus: Sequence[Gpu], variables: Mapping[str, str]) -> list[Gpu]:
    """Outside a job that is all of them, whatever mask the user has set."""
    if LEASE in variables:
        return named_by(variables.get(MASK, ""), gpus)
    if not any(name in variables for name in _JOB_VARIABLES):
        return list(gpus)
    if given := variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS"):
        # Where Slurm hides the other GPUs, those that are left are numbered again from 0.
        return list(gpus) if len(entries_of(given)) >= len(gpus) else named_by(given, gpus)
    # Slurm always sets a mask for a job that has GPUs. The others often give whole nodes.
    return named_by(variables.get(MASK, "" if "SLURM_JOB_ID" in variables else None), gpus)


def variables_for(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Show a program exactly these. A UUID means the same GPU in any order."""
    if all(gpu.uuid for gpu in gpus):
        return {MASK: ",".join(gpu.uuid or "" for gpu in gpus)}
    return {MASK: ",".join(str(gpu.index) for gpu in gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
