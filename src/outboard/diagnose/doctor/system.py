"""Check the limits and variables that break GPU jobs, though the GPU is fine."""

import os
import re
import resource
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from outboard.diagnose.doctor.checks import Check, failed, passed, skipped, warning
from outboard.explain.causes import CAUSES
from outboard.explain.explanations import explain_text
from outboard.process import children
from outboard.units import size_text

MIN_SHARED_BYTES = MIN_DISK_BYTES = 1 << 30
CONTAINER_SHARED_BYTES = 64 << 20  # The engines' default, which one batch of images fills.
MIN_OPEN_FILES = 1024
_CUDA_LIBRARY = re.compile(r"lib(cudnn|nccl|cublas|nvJitLink|cusparse|cuda)\.so")
_DMESG_SECONDS = 5


def check_system() -> Iterator[Check]:
    yield check_shared_memory(Path("/dev/shm"))
    yield from _limits()
    yield _libraries()
    yield from _variables()
    yield _kernel_log()


def check_shared_memory(folder: Path) -> Check:
    name = "shared memory"
    if not folder.is_dir():
        return skipped(name, f"There is no {folder}.")
    free = shutil.disk_usage(folder).free
    detail = f"{folder} has {size_text(free)} free."
    if free >= MIN_SHARED_BYTES:
        return passed(name, detail)
    return (failed if free <= CONTAINER_SHARED_BYTES else warning)(name, "shm-too-small", detail)


def _limits() -> Iterator[Check]:
    free = shutil.disk_usage(".").free
    detail = f"This folder's disk has {size_text(free)} free."
    yield passed("disk", detail) if free >= MIN_DISK_BYTES else warning("disk", "disk-full", detail)
    name, files = "open files", resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < MIN_OPEN_FILES:
        yield warning(name, "too-many-open-files", f"The limit is {files}.")
    else:
        yield passed(name, f"The limit is {files}.")
    if any(Path("/sys/class/infiniband").glob("*")):
        name, locked = "locked memory", resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if locked == resource.RLIM_INFINITY:
            yield passed(name, "It is unlimited, as InfiniBand needs.")
        else:
            yield warning(name, "memlock-limit", f"The limit is {size_text(locked)}.")


def _libraries() -> Check:
    name = "CUDA libraries"
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        files = os.listdir(folder) if os.access(f"{folder}/.", os.R_OK) else []
        found = {match[1] for file in files if (match := _CUDA_LIBRARY.match(file))}
        if "cuda" in found and Path(folder).name in ("compat", "stubs"):
            detail = f"{folder}, on LD_LIBRARY_PATH, can hide the driver's own libcuda."
            return warning(name, "driver-library-mismatch", detail, "Take it off LD_LIBRARY_PATH.")
        if (found := found - {"cuda"}) and "site-packages" not in folder:
            detail = (
                f"{folder}, on LD_LIBRARY_PATH, has {', '.join(sorted(found))}: they can hide "
                "torch's own."
            )
            return warning(name, "cuda-library-conflict", detail)
    return passed(name, "No other copies are on LD_LIBRARY_PATH.")


def _variables() -> Iterator[Check]:
    interfaces = [name for _, name in socket.if_nameindex()]
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if (value := os.environ.get(name, "")) and not value.startswith("^"):
            is_whole = name.startswith("GLOO") or value.startswith(
                "="
            )  # NCCL takes a name's start.
            fits = str.__eq__ if is_whole else str.startswith
            if any(
                fits(real, named) for real in interfaces for named in value.lstrip("=").split(",")
            ):
                yield passed(name, f"{value} is an interface here.")
            else:
                detail = f"{name} is {value}, and this machine has {', '.join(interfaces)}."
                yield failed(name, "nccl-bad-interface", detail)
    if "NCCL_TIMEOUT" in os.environ:
        remedy = "Give `timeout=` to `init_process_group`."
        yield warning(
            "NCCL_TIMEOUT", "collective-timeout", "It is set, and nothing reads it.", remedy
        )


def _kernel_log() -> Check:
    name = "kernel log"
    program = shutil.which("dmesg")
    outcome = program and children.run_one([program], _DMESG_SECONDS)
    if not outcome or outcome.exit_code != 0:
        return skipped(name, "You may not read it.")
    lines = [line for line in outcome.output.splitlines() if re.search("NVRM|SXid", line)]
    diagnosis = explain_text("\n".join(lines))
    if diagnosis.cause and CAUSES[diagnosis.cause].fault == "device":
        return warning(name, diagnosis.cause, diagnosis.text or "")
    return passed(name, "It shows no hardware fault of a GPU.")
