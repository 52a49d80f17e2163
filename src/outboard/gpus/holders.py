"""The processes that hold GPU memory: whose they are, and ending the user's own."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from outboard.gpus import allocation
from outboard.gpus.records import Holder

TERM_SECONDS = 5
_SHOWN_WORDS, _SHOWN_CHARS = 2, 60  # Further arguments may be secrets.


def identify(pid: int, used_bytes: int | None, kind: str) -> Holder:
    with contextlib.suppress(psutil.Error, OSError, OverflowError):
        process = psutil.Process(pid)
        is_mine = process.uids().real == os.getuid()
        if not is_mine or _can_be_a_holder(pid):
            words = process.cmdline()[:_SHOWN_WORDS] or [process.name()]
            shown = " ".join(os.path.basename(word.partition("=")[0]) for word in words)
            command = " ".join(shown.encode(errors="replace").decode().split())[:_SHOWN_CHARS]
            return Holder(
                pid, used_bytes, kind, process.username(), command, process.create_time(), is_mine
            )
    return Holder(pid, used_bytes, kind)


def _can_be_a_holder(pid: int) -> bool:
    """In a container NVML gives the host's numbers, and a process here may have the same."""
    if not os.path.exists("/dev/nvidiactl"):
        return True
    targets = (os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir())
    return any(target.startswith("/dev/nvidia") for target in targets)


def is_of_this_job(holder: Holder) -> bool:
    """Jobs can share a GPU. A process that is in none, like a shell that is in none, fits any."""
    with contextlib.suppress(psutil.Error):
        theirs = allocation.job_of(psutil.Process(holder.pid).environ())
        ours = allocation.job_of(os.environ)
        return all(theirs.get(name, value) == value for name, value in ours.items())
    return True


def end(holders: Sequence[Holder]) -> list[int]:
    """End those that are the user's and are still the same process. Return their ids."""
    processes = []
    for holder in holders:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(holder.pid)  # It checks its start again at each signal.
            if process.create_time() == holder.started and process.uids().real == os.getuid():
                process.terminate()
                processes.append(process)
    for process in psutil.wait_procs(processes, TERM_SECONDS)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return [process.pid for process in processes]
