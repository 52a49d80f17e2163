"""End this process, and the leased server below it, once its remote user has gone."""

import fcntl
import os
import signal
import time
from pathlib import Path

import psutil

GRACE_SECONDS = 20  # For a tunnel to be opened again. An open session has a grace of its own.


def _is_held(users_file: Path) -> bool:
    """The agent of a login that is still open has a lock on it."""
    try:
        with users_file.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def end_when_unused(users_file: Path) -> None:
    used_at, own = time.monotonic(), psutil.Process()
    while time.monotonic() - used_at < GRACE_SECONDS:
        time.sleep(0.5)
        if _is_held(users_file) or any(child not in own.children() for child in own.children(True)):
            used_at = time.monotonic()
    os.kill(os.getpid(), signal.SIGTERM)
