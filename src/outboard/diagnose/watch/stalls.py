"""Notice that a job has gone quiet while its GPUs are idle, and find out why."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from outboard.diagnose.watch import ranks, stacks
from outboard.diagnose.watch.folders import Folders
from outboard.diagnose.watch.tap import Tap
from outboard.gpus import survey
from outboard.gpus.records import Gpu

IDLE_PERCENT = 5
_TERM_SECONDS = 3
_MAX_RECHECK_SECONDS = 30


class StallWatch:
    def __init__(
        self,
        tap: Tap,
        folders: Folders,
        variables: dict[str, str],
        quiet_seconds: float,
        ends_hung_job: bool,
        say: Callable[[str], None],
    ) -> None:
        self.hung_on: Gpu | None = None
        self._tap, self._folders, self._variables, self._say = tap, folders, variables, say
        self._quiet_seconds, self._ends_hung_job = quiet_seconds, ends_hung_job
        self._is_over = threading.Event()

    def start(self, pid: int) -> None:
        threading.Thread(target=self._run, args=(psutil.Process(pid),), daemon=True).start()

    def finish(self) -> None:
        self._is_over.set()

    def _run(self, job: psutil.Process) -> None:
        patience, looked_at, told_at = self._quiet_seconds, 0.0, math.inf
        while not self._is_over.wait(min(self._quiet_seconds / 4, 1)):
            if self._tap.last_heard > told_at:  # A log of stderr alone would seem to end in a hang.
                self._say("The job is printing again.")
                told_at = math.inf
            if time.monotonic() - max(self._tap.last_heard, looked_at) >= patience:
                with contextlib.suppress(psutil.Error, OSError):
                    if self._look(job):
                        told_at = time.monotonic()
                        patience *= 4  # A job that is often quiet is not nagged.
                looked_at = time.monotonic()

    def _look(self, job: psutil.Process) -> bool:
        processes, heard = [job, *job.children(recursive=True)], self._tap.last_heard
        answers = ranks.ask(self._folders.shared, self._quiet_seconds)
        # A rank that waits in NCCL keeps its GPU at 100%, so the GPUs cannot tell.
        if len(answers) > 1 and any(each.waits_in for each in answers):
            return self._look_again(answers, heard)
        machine, pids = survey.read(), {process.pid for process in processes}
        held = [gpu for gpu in machine.gpus if pids & {holder.pid for holder in gpu.holders}]
        gpus = held or survey.visible(machine.gpus, self._variables)
        busy = [gpu for gpu in gpus if (gpu.utilization or 0) > IDLE_PERCENT]
        if held and len(busy) == len(held):
            return False
        places = ranks.describe(answers) or stacks.where(processes, self._folders.local)
        # A context takes memory, so a GPU is only tried while the job has none on it.
        is_starting = not held and _has_loaded_the_driver(processes)
        first = (
            survey.probed(gpus[:1], min(survey.SECONDS, max(self._quiet_seconds, 2)))
            if is_starting
            else []
        )
        if self._is_over.is_set() or self._tap.last_heard != heard:
            return False
        quiet = _quiet_since(heard)
        if first and first[0].cause == "gpu-unresponsive":
            self.hung_on = first[0]
            news = (
                f"{quiet}. It has hung at its first CUDA call: GPU {first[0].index} does not "
                "answer."
            )
        elif not held and busy and len(busy) == len(gpus):
            return False  # In a container, its own work looks like another's.
        else:
            idle = ", ".join(str(gpu.index) for gpu in gpus if gpu not in busy)
            news = f"{quiet}, and " + (
                f"GPU {idle} is idle." if idle else "no GPU here is at work."
            )
        self._say("\n".join([news, *places]))
        if self.hung_on and self._ends_hung_job:
            _end(processes)
        return True

    def _look_again(self, before: list[ranks.Answer], heard: float) -> bool:
        """In a healthy job too, some rank is always in a collective."""
        self._is_over.wait(min(self._quiet_seconds / 2, _MAX_RECHECK_SECONDS))
        now = ranks.ask(self._folders.shared, self._quiet_seconds)
        marks = {each.rank: each.progress for each in before if each.progress}
        has_moved = any(e.progress and marks.get(e.rank, e.progress) != e.progress for e in now)
        if has_moved or self._is_over.is_set() or self._tap.last_heard != heard:
            return False
        if is_waiting := any(each.waits_in for each in now):
            self._say("\n".join([f"{_quiet_since(heard)}.", *ranks.describe(now)]))
        return is_waiting


def _quiet_since(heard: float) -> str:
    return f"The job has printed nothing for {time.monotonic() - heard:.0f} s"


def _has_loaded_the_driver(processes: list[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(OSError):
            if b"/libcuda.so" in Path(f"/proc/{process.pid}/maps").read_bytes():
                return True
    return False


def _end(processes: list[psutil.Process]) -> None:
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                send(process)
        deadline = time.monotonic() + _TERM_SECONDS  # Not wait_procs: the job is another's to reap.
        while any(p.is_running() for p in processes) and time.monotonic() < deadline:
            time.sleep(0.05)
