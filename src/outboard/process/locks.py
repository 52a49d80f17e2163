"""Ask whether another process holds a lock on a file."""

import contextlib
import fcntl
from pathlib import Path


def is_locked(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
