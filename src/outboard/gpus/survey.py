"""Read this machine's GPUs, and find which of them work."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from outboard.gpus import allocation, holders
from outboard.gpus.ask_driver import NO_LIBRARY
from outboard.gpus.records import Gpu, Instance, Machine
from outboard.process import children
from outboard.units import size_text

SECONDS = 15.0  # Without persistence mode, a healthy driver takes some to start.
MIN_FREE_BYTES = 1 << 30
_NVML, _DRIVER = (Path(__file__).with_name(f"ask_{name}.py") for name in ("nvml", "driver"))
_NVML_CAUSES = {
    4: "cuda-init-failed",  # No permission.
    9: "no-nvidia-driver",  # Not loaded.
    12: "no-nvidia-driver",  # No library.
    15: "gpu-fell-off-bus",
    16: "gpu-unresponsive",  # It needs a reset.
    18: "driver-library-mismatch",
}
_CUDA_CAUSES = {
    NO_LIBRARY: "no-nvidia-driver",
    2: "gpu-held-by-others",
    34: "no-nvidia-driver",  # The toolkit's stub was loaded in its place.
    46: "gpu-held-by-others",
    100: "no-visible-gpu",
    214: "gpu-ecc-error",
    216: "gpu-held-by-others",
    220: "nvlink-error",
    802: "fabric-manager-not-ready",
    803: "driver-library-mismatch",
    804: "driver-library-mismatch",
}


def is_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
    return any(map(os.path.exists, marks)) or "KUBERNETES_SERVICE_HOST" in os.environ


def _is_loaded() -> bool:
    """Whether the kernel has the driver. A container sees that, even when it was given no GPU."""
    return os.path.exists("/sys/module/nvidia")


def read(seconds: float = SECONDS) -> Machine:
    """Ask NVML alone. Only a GPU that does not answer, or reports a fault, gets a cause."""
    (outcome,) = children.run([children.script(_NVML)], seconds)
    if not outcome.records:
        if outcome.exit_code is None:
            return Machine(
                cause="gpu-unresponsive", problem=f"NVML gave no answer in {seconds:g} s."
            )
        return Machine(cause="cuda-init-failed", problem=f"NVML crashed: {outcome.output[-200:]}")
    system, *answers = outcome.records
    if "error" in system:
        cause = _NVML_CAUSES.get(system["error"])
        if is_container() and (cause is None or (cause == "no-nvidia-driver" and _is_loaded())):
            cause = "container-without-gpu"
        return Machine(cause=cause or "cuda-init-failed", problem=f"NVML says: {system['text']}.")
    found = {answer["index"]: answer for answer in answers}
    gpus = tuple(_gpu(index, found.get(index), seconds) for index in range(system["count"]))
    if not gpus:
        cause = "container-without-gpu" if is_container() and _is_loaded() else "no-visible-gpu"
        return Machine(system["driver"], system["cuda"], (), cause, "The driver shows no GPU.")
    return Machine(system["driver"], system["cuda"], gpus)


def _gpu(index: int, answer: dict[str, Any] | None, seconds: float) -> Gpu:
    if answer is None:
        return Gpu(index).with_problem("gpu-unresponsive", f"no answer in {seconds:g} s")
    if "error" in answer:
        cause = _NVML_CAUSES.get(answer["error"], "gpu-fell-off-bus")
        return Gpu(index).with_problem(cause, f"NVML says: {answer['text']}")
    answer["holders"] = tuple(holders.identify(*fields) for fields in answer["holders"])
    answer["instances"] = msgspec.convert(answer["instances"], tuple[Instance, ...])
    recovery = answer.pop("recovery")
    gpu = Gpu(**answer)
    if gpu.ecc_errors:
        return gpu.with_problem(
            "gpu-ecc-error", f"{gpu.ecc_errors} uncorrected ECC error(s) since boot"
        )
    if recovery:
        return gpu.with_problem("gpu-unresponsive", f"its driver asks for {recovery}")
    return gpu


def survey(
    withheld: Mapping[str, str],
    min_free_bytes: int = MIN_FREE_BYTES,
    probe: bool = True,
    seconds: float = SECONDS,
) -> Machine:
    """GPUs outside a job's allocation, or `withheld` by a lease or a drain, are not touched."""
    machine = read(seconds)
    allowed = allocation.allocated(machine.gpus, os.environ)
    gpus = [
        _judged(gpu, gpu in allowed, min_free_bytes, withheld.get(gpu.uuid or ""))
        if gpu.works
        else gpu
        for gpu in machine.gpus
    ]
    if probe:
        for gpu in probed([gpu for gpu in gpus if gpu.works], seconds):
            gpus[gpu.index] = gpu
    return msgspec.structs.replace(machine, gpus=tuple(gpus))


def _judged(gpu: Gpu, is_allocated: bool, min_free_bytes: int, withholding: str | None) -> Gpu:
    if withholding:
        return gpu.with_problem("gpu-held-by-others", withholding)
    if not is_allocated:
        return gpu.with_problem("no-visible-gpu", "not allocated to this job")
    if gpu.mode == "prohibited":
        return gpu.with_problem("gpu-held-by-others", "its compute mode is prohibited")
    if gpu.mode == "exclusive" and any(holder.kind == "compute" for holder in gpu.holders):
        return gpu.with_problem("gpu-held-by-others", "busy, in exclusive mode")
    if gpu.free_bytes is not None and gpu.free_bytes < min_free_bytes:
        return gpu.with_problem("gpu-held-by-others", f"only {size_text(gpu.free_bytes)} free")
    return gpu


def probed(gpus: list[Gpu], seconds: float = SECONDS) -> list[Gpu]:
    """Make a context on each, all at once. Each child sees only its own."""
    jobs = [
        children.script(_DRIVER, gpu.uuid or "only", **allocation.variables_for([gpu]))
        for gpu in gpus
    ]
    outcomes = children.run(jobs, seconds)
    problems = (_problem_of(outcome, seconds) for outcome in outcomes)
    return [
        gpu.with_problem(*found) if found else gpu
        for gpu, found in zip(gpus, problems, strict=True)
    ]


def _problem_of(outcome: children.Outcome, seconds: float) -> tuple[str, str] | None:
    match outcome.records:
        case [{"error": code, "call": call}]:
            words = call if code == NO_LIBRARY else f"{call} failed with error {code}"
            return _CUDA_CAUSES.get(code, "cuda-init-failed"), words
        case [_]:
            return None
    if outcome.exit_code is None:
        return "gpu-unresponsive", f"no context in {seconds:g} s"
    return "cuda-init-failed", f"the driver crashed, with exit code {outcome.exit_code}"


def visible(
    gpus: tuple[Gpu, ...], variables: dict[str, str] | None = None, seconds: float = 3
) -> list[Gpu]:
    """Return those that a program started now would see, in CUDA's order."""
    if len(gpus) > 1:
        (outcome,) = children.run([children.script(_DRIVER, **variables or {})], seconds)
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        match outcome.records:
            case [{"uuids": uuids}] if all(uuid in by_uuid for uuid in uuids):
                return [by_uuid[uuid] for uuid in uuids]
    return allocation.named_by({**os.environ, **(variables or {})}.get(allocation.MASK), gpus)
