"""End this process, and the leased server below it, once its remote user has gone."""

import os
import signal
import time
from pathlib import Path

import psutil

from outboard.process.locks import is_locked

GRACE_SECONDS = 20  # For a tunnel to be opened again. An open session has a grace of its own.


def end_when_unused(users_file: Path) -> None:
    """Each login that is still open has a lock on this file."""
    used_at, own = time.monotonic(), psutil.Process()
    while time.monotonic() - used_at < GRACE_SECONDS:
        time.sleep(0.5)
        if is_locked(users_file) or any(
            child not in own.children() for child in own.children(True)
        ):
            used_at = time.monotonic()
    os.kill(os.getpid(), signal.SIGTERM)
