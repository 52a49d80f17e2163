"""The upload cache: pieces of weights on disk, each named by its key.

Sessions share the folder. Whatever one finds missing or damaged, its client sends again, so no
state of the folder can give a wrong value.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from outboard import private
from outboard.wire.caching import HINT_BYTES, KEY_BYTES, key_of
from outboard.wire.frames import CHUNK_BYTES

MAX_ENTRIES = 1 << 16
MAX_UNUSED_SECONDS = 14 * 24 * 3600
MIN_FREE_BYTES = 256 << 20  # Left to the disk's other users.
_SWEEPS = 16  # Room is made for this share of the limits at a time.
_ROOM = struct.Struct("<qq")  # The bytes and entries that may be added before the next sweep.


def _unexpired(folder: Path) -> list[tuple[float, int, str]]:
    """Delete the others. Return each one's last use, size and name."""
    entries, oldest = [], time.time() - MAX_UNUSED_SECONDS
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):
                if (facts := entry.stat()).st_mtime < oldest:
                    os.unlink(entry)
                else:
                    entries.append((facts.st_mtime, facts.st_size, entry.name))
    return entries


def expire(folders: Iterable[Path]) -> None:
    for folder in folders:
        _unexpired(folder)


class UploadCache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._allowance_bytes = limit_bytes  # A model too large must not evict its own start.
        self._used: set[bytes] = set()  # The keys that count against that.
        self._has_swept = False

    def hints(self) -> bytes:
        hints = bytearray()
        for _, _, name in _unexpired(self._folder)[:MAX_ENTRIES]:
            with contextlib.suppress(ValueError):
                hints += bytes.fromhex(name)[:HINT_BYTES] if len(name) == 2 * KEY_BYTES else b""
        return bytes(hints)

    def fetch(self, key: bytes) -> bytes | None:
        path = self._folder / key[: KEY_BYTES + 1].hex()
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                data = file.read(CHUNK_BYTES)
            if key_of(data) == key:
                self._count(key, len(data))
                with contextlib.suppress(OSError):
                    os.utime(path)
                return data
            _log(f"The upload cache's entry {path.name[:16]} is damaged, and is dropped.")
            path.unlink()
        self._used.discard(key)
        return None

    def has_room_for(self, size_bytes: int) -> bool:
        return size_bytes <= self._allowance_bytes

    def keep(self, data: bytes | memoryview) -> None:
        if not self.has_room_for(len(data)) or (key := key_of(data)) in self._used:
            return
        path = self._folder / key.hex()
        draft = path.with_suffix(f".{os.getpid()}")
        try:
            self._take_room(len(data))
            self._check_reserve(len(data))
            draft.write_bytes(data)
            self._check_reserve(0)  # Others may have written meanwhile.
            draft.replace(path)
        except OSError as error:
            _log(f"The upload cache is off for this session: {error.strerror}, in {self._folder}.")
            self._allowance_bytes = 0
            with contextlib.suppress(OSError):
                draft.unlink()
            return
        self._count(key, len(data))

    def _count(self, key: bytes, size_bytes: int) -> None:
        if key not in self._used:
            self._used.add(key)
            self._allowance_bytes -= size_bytes

    def _check_reserve(self, size_bytes: int) -> None:
        if shutil.disk_usage(self._folder).free - size_bytes < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _take_room(self, size_bytes: int) -> None:
        """The room is counted in a file, so that the limit holds for all sessions together."""
        private.make_folder(self._folder)
        with open(os.open(f"{self._folder}.room", os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            with contextlib.suppress(OSError):  # Some network disks have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            room_bytes, entries = _ROOM.unpack(file.read(_ROOM.size).ljust(_ROOM.size, b"\0"))
            if size_bytes > room_bytes or entries <= 0 or not self._has_swept:
                room_bytes, entries = self._make_room(size_bytes)
            os.pwrite(file.fileno(), _ROOM.pack(room_bytes - size_bytes, entries - 1), 0)

    def _make_room(self, needed_bytes: int) -> tuple[int, int]:
        """Drop the entries that were used longest ago."""
        room_bytes = max(needed_bytes, min(self._limit_bytes // _SWEEPS, self._allowance_bytes))
        room_entries = MAX_ENTRIES // _SWEEPS
        entries = sorted(_unexpired(self._folder), reverse=True)
        total_bytes = sum(size for _, size, _ in entries) + room_bytes
        while entries and (
            total_bytes > self._limit_bytes or len(entries) + room_entries > MAX_ENTRIES
        ):
            _, size, name = entries.pop()
            (self._folder / name).unlink(missing_ok=True)
            total_bytes -= size
        self._has_swept = True
        return room_bytes, room_entries


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)  # The listener logs what a session prints.
