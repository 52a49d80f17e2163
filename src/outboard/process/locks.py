"""Locks on files, which end with their holder.

Some network disks refuse `flock`. There a holder leaves a claim beside the file, named for its
process, and a claim counts while that process lives. So it excludes only this machine's processes,
and needs Linux.
"""

import contextlib
import fcntl
import glob
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from outboard.process.table import Processes

_processes = Processes()


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor: int | None = None  # While it is held.

    @property
    def _claim(self) -> Path:
        return Path(f"{self.path}.{os.getpid()}.{_processes.birth(os.getpid())}.claim")

    def take(self, is_shared: bool = False) -> bool:
        """Return False if another has it."""
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(
                self.descriptor, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX | fcntl.LOCK_NB
            )
            is_ours = True
        except BlockingIOError:
            is_ours = False
        except OSError:
            self._claim.touch()
            is_ours = is_shared or _living_claims(self.path) == [self._claim]
        try:  # Its last holder may have deleted the file.
            is_ours = is_ours and os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        except FileNotFoundError:
            is_ours = False
        if not is_ours:
            self.release()
        return is_ours

    def release(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            with contextlib.suppress(OSError):
                self._claim.unlink()
        self.descriptor = None


@contextlib.contextmanager
def holding(path: Path) -> Iterator[None]:
    lock = Lock(path)
    while not lock.take():
        time.sleep(random.uniform(0.02, 0.1))  # Two claims that met must not meet again.
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return bool(_living_claims(path))
    return False


def _living_claims(path: Path) -> list[Path]:
    living = []
    for claim in path.parent.glob(f"{glob.escape(path.name)}.*.*.claim"):
        pid, birth, _ = claim.name.split(".")[-3:]
        if pid.isdigit() and _processes.birth(int(pid)) == birth:
            living.append(claim)
        elif birth.startswith(_processes.boot_id()):
            claim.unlink(missing_ok=True)
    return living
