"""Find how many GPUs a job is made for, so that a retry never has fewer.

A job may fail before it has touched them all, or have ended before anyone looked. So the largest of
several signs counts. `startup/sitecustomize.py` leaves those that only the process itself has.
"""

import contextlib
import re
import threading
from collections.abc import Mapping
from pathlib import Path

import psutil

from outboard.gpus import survey

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 10.0
_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "WORLD_SIZE")
_OF_RANKS = re.compile(rb"\[rank\d+\]|Process(Raised|Exited)Exception|ChildFailedError")


class Width:
    def __init__(self, folder: Path) -> None:
        self._folder, self._is_over = folder, threading.Event()
        self._held: set[int] = set()
        self._ranks = 0

    def start(self, pid: int) -> None:
        threading.Thread(target=self._sample, args=(psutil.Process(pid),), daemon=True).start()

    def _sample(self, job: psutil.Process) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._is_over.is_set():
            with contextlib.suppress(psutil.Error):
                processes = [job, *job.children(recursive=True)]
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        self._ranks = max(self._ranks, _ranks_in(process.environ()))
                pids = {process.pid for process in processes}
                for gpu in survey.read().gpus:
                    if pids & {holder.pid for holder in gpu.holders}:
                        self._held.add(gpu.index)
            self._is_over.wait(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE_SECONDS)

    def finish(self, last_output: bytes) -> int | None:
        """Return None for a job of several ranks that never said how many."""
        self._is_over.set()
        ranks = max([self._ranks, *self._noted("ranks")])
        if not ranks and _OF_RANKS.search(last_output):
            return None
        return max(1, ranks, len(self._held), *self._noted("gpus"))

    def _noted(self, kind: str) -> list[int]:
        return [int(path.stem) for path in self._folder.glob(f"*.{kind}") if path.stem.isdecimal()]


def _ranks_in(variables: Mapping[str, str]) -> int:
    sizes = (variables.get(name, "") for name in _SIZES)
    return next((int(size) for size in sizes if re.fullmatch(r"[0-9]{1,6}", size)), 0)
