"""The processes that hold GPU memory, and whose they are."""

import contextlib
import os
from pathlib import Path

import psutil

from outboard.gpus.records import Holder

_SHOWN_WORDS, _SHOWN_CHARS = 2, 60  # Further arguments may be secrets.


def identify(pid: int, used_bytes: int | None, kind: str, utilization: int | None = None) -> Holder:
    with contextlib.suppress(psutil.Error, OSError, OverflowError):
        process = psutil.Process(pid)
        is_mine = process.uids().real == os.getuid()
        if not is_mine or _can_be_a_holder(pid):
            words = process.cmdline()[:_SHOWN_WORDS] or [process.name()]
            shown = " ".join(os.path.basename(word.partition("=")[0]) for word in words)
            command = " ".join(shown.encode(errors="replace").decode().split())[:_SHOWN_CHARS]
            who = process.username(), command, process.create_time(), is_mine
            return Holder(pid, used_bytes, kind, *who, utilization)
    return Holder(pid, used_bytes, kind, utilization=utilization)


def _can_be_a_holder(pid: int) -> bool:
    """In a container NVML gives the host's numbers, and a process here may have the same."""
    if not os.path.exists("/dev/nvidiactl"):
        return True
    targets = (os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
    return any(target.startswith("/dev/nvidia") for target in targets)
