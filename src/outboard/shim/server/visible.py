"""Narrow a session's GPUs by its program's own CUDA_VISIBLE_DEVICES, before the driver starts."""

import os
import sys

from outboard import settings
from outboard.gpus import allocation
from outboard.shim.server.libraries import call, word_from


def _count_gpus() -> int:
    """A child asks, because the driver reads its mask only once."""
    if (child := os.fork()) == 0:
        count = 0
        try:
            call("cuInit", 0)
            count = word_from("cuDeviceGetCount")
        finally:
            os._exit(count)
    return max(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)


def narrow(mask: str) -> None:
    """Its numbers count among the server's GPUs, so it cannot reach beyond a lease."""
    gpus = _count_gpus()
    if picked := allocation.indices_in(mask, gpus):
        offered = allocation.entries_of(os.environ.get(settings.GPU_MASK, ""))
        names = (offered[index] if offered else str(index) for index in picked)
        os.environ[settings.GPU_MASK] = ",".join(names)
    elif gpus:
        print(f"outboard: {allocation.ignored(mask, gpus)}", file=sys.stderr, flush=True)
