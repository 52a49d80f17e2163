"""Warn the ranks of the job's time limit, and queue the job again.

Slurm sends a warning of its own. PBS has none, so the time is kept here too.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from outboard import settings
from outboard.errors import BadSetting, SchedulerFailed
from outboard.process.threads import start_thread
from outboard.schedulers import slurm
from outboard.schedulers.asking import ask, ask_briefly
from outboard.schedulers.request import warning_seconds

_MARGIN_SECONDS = 10  # To queue it again while the job still runs.
_RECHECK_SECONDS = 600  # A job's limit can be changed.


def restarts(variables: Mapping[str, str]) -> int:
    count = variables.get("SLURM_RESTART_COUNT") or settings.RESTARTS.read(variables)
    return int(count) if count.isdecimal() else 0


class Requeuer:
    def __init__(
        self, limit: int, variables: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        self._restarts, self._say = restarts(variables), say
        self._may_requeue = self._restarts < limit
        self._slurm_job = variables.get("SLURM_JOB_ID", "")
        self._pbs_job = variables.get("PBS_JOBID", "")
        self._seconds, _, self._script = settings.JOB_SCRIPT.read(variables).partition(" ")
        if not self._slurm_job and not (self._pbs_job and self._seconds.isdecimal()):
            raise BadSetting(
                "--requeue works only in a batch job.", "`outboard job new --requeue N` writes one."
            )
        self._warned, self._ended = threading.Event(), threading.Event()
        self._is_queued = False

    def start(self) -> None:
        if self._slurm_job and not self._may_requeue:  # Nor may Slurm, after a preemption.
            ask_briefly("scontrol", "update", f"JobId={self._slurm_job}", "Requeue=0")
        self._thread = start_thread(self._keep_time)

    def is_first_warning(self) -> bool:
        """A second one would interrupt the save."""
        is_first = not self._warned.is_set()
        self._warned.set()
        return is_first

    def finish(self) -> bool:
        """Return whether the job is queued again."""
        self._ended.set()
        if self._warned.is_set():
            self._thread.join()
        return self._is_queued

    def _times(self) -> tuple[float, float]:
        """Return the seconds that are left, and how long before the end the warning is due."""
        if self._slurm_job:
            said = ask_briefly("squeue", "-h", "-j", self._slurm_job, "-o", "%L %l").split()
            left, limit = map(slurm.seconds_of, said) if len(said) == 2 else (None, None)
            if left is None or limit is None:
                return float("inf"), warning_seconds(None)
            return left, warning_seconds(limit)
        used = time.time() - psutil.Process().create_time()  # The job's script has become this.
        return int(self._seconds) - used, warning_seconds(int(self._seconds))

    def _keep_time(self) -> None:
        left, lead = self._times()
        while not self._warned.wait(min(max(left - lead, 0), _RECHECK_SECONDS)):
            left, lead = self._times()
            if left <= lead:
                os.kill(os.getpid(), signal.SIGUSR1)
                self._warned.wait(1)
        left, lead = self._times()
        self._say("The job is near its end, and passes on the warning, SIGUSR1.")
        self._ended.wait(min(left - _MARGIN_SECONDS, 2 * lead))
        if not self._may_requeue:
            if self._restarts:
                self._say(f"It is not queued again: that has happened {self._restarts} time(s).")
            return
        self._say("Queueing the job again.")
        try:
            if self._slurm_job:
                ask("scontrol", "requeue", self._slurm_job)
            else:  # Only an operator may use qrerun.
                count = f"{settings.RESTARTS.name}={self._restarts + 1}"
                after = f"depend=afterany:{self._pbs_job}"
                os.chdir(os.environ.get("PBS_O_WORKDIR", "."))  # Its log goes beside this one's.
                job = ask("qsub", "-v", count, "-W", after, self._script).strip()
                self._say(f"It is job {job}.")
                if note := settings.JOB_ID_FILE.read():
                    Path(note).write_text(job)
            self._is_queued = True
        except (SchedulerFailed, OSError) as error:
            self._say(f"The job could not be queued again: {error}")
