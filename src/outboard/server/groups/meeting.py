"""A private folder in which a group's ranks meet, and see which of them have gone.

A rank locks a file for as long as its session lives, and leaves a note if it goes in good order.
"""

import contextlib
import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from outboard import stored
from outboard.process.locks import Lock, is_locked

_PARENT = Path("/tmp")  # A home may be on a network disk, whose locks are slow or missing.


class Gone(NamedTuple):
    collectives: int  # How many it took part in.
    reason: str


class Meeting:
    def __init__(self, name: str) -> None:
        self._folder = _PARENT / f"outboard-group-{hashlib.sha256(name.encode()).hexdigest()[:24]}"
        self.store = self._folder / "store"

    def _is_ours(self) -> bool:
        facts = self._folder.lstat()
        return facts.st_uid == os.geteuid() and facts.st_mode == 0o40700

    def enter(self, rank: int) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        if not self._is_ours():
            raise PermissionError(f"{self._folder} is not this user's alone")
        self._lock = Lock(self._folder / f"{rank}.new")
        self._lock.take()
        self._lock.path.rename(self._folder / f"{rank}.lock")  # Only now, or it would look gone.

    def note_gone(self, rank: int, collectives: int, reason: str) -> bool:
        """The first note stands. Return False if no rank has come yet."""
        try:
            if self._is_ours():
                note = json.dumps([collectives, reason]).encode()
                stored.write(self._folder / f"{rank}.gone", note, may_replace=False)
        except FileExistsError:
            pass
        except OSError:
            return False
        return True

    def gone(self, rank: int) -> Gone | None:
        lock = self._folder / f"{rank}.lock"
        has_ended = lock.exists() and not is_locked(lock)  # First, since the note comes before.
        with contextlib.suppress(OSError):
            return Gone(*json.loads((self._folder / f"{rank}.gone").read_bytes()))
        return Gone(0, "its session on the server has ended") if has_ended else None

    def tidy(self, size: int) -> None:
        if all(map(self.gone, range(size))):
            shutil.rmtree(self._folder, ignore_errors=True)
