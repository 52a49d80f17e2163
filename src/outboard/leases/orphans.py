"""Keep a leased program's daemons within reach, as those of `tmux new -d` and `setsid`."""

import contextlib
import ctypes
import os
import sys
import time

import psutil

from outboard.process.threads import start_thread

_BECOME_PARENT_OF_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
_REAP_SECONDS = 5


def adopt() -> None:
    """They become this process's children, and the broker counts those as the lease's."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_BECOME_PARENT_OF_ORPHANS, 1, 0, 0, 0)


def keep_reaping(program: int) -> None:
    start_thread(lambda: _reap(program))


def _reap(program: int) -> None:
    """A child that this process started itself is waited for long before a second look."""
    ended: set[int] = set()
    while True:
        time.sleep(_REAP_SECONDS)
        with contextlib.suppress(psutil.Error, ChildProcessError):
            now = {c.pid for c in psutil.Process().children() if c.status() == psutil.STATUS_ZOMBIE}
            before, ended = ended, now - {program}
            for pid in before & ended:
                os.waitpid(pid, os.WNOHANG)
