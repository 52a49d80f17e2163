"""A parked session's data: what it holds, and then its storages' bytes, each with a checksum.

It is no stored format. Only the code that wrote it reads it.
"""

import contextlib
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import torch
import xxhash

from outboard import parked, stored
from outboard.server.backends.base import Backend, memory_at
from outboard.server.session.frame_loop import SavedSession
from outboard.units import size_text
from outboard.wire import messages
from outboard.wire.frames import CHUNK_BYTES

MAX_TOTAL_BYTES = 256 << 30  # Of the sessions in one folder.
MAX_STATE_BYTES = 1 << 30  # Of all but the storages.
MIN_FREE_BYTES, MIN_FREE_SHARE = 256 << 20, 0.05  # The lesser is left to the disk's other users.
_AHEAD_BYTES = 32 << 20
_ADVICE_BYTES = 512 << 10  # Linux reads ahead only so much for one call.
_SIZE = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_STATE = messages.decoder(SavedSession)


class NotParked(Exception):
    """Its text says why."""


class Damaged(Exception):
    """The data is not what was written."""


def _pieces(
    storages: Sequence[torch.UntypedStorage],
) -> Iterator[tuple[torch.UntypedStorage, int, int]]:
    for storage in storages:
        for offset in range(0, size_bytes := storage.nbytes(), CHUNK_BYTES):
            yield storage, offset, min(CHUNK_BYTES, size_bytes - offset)


def write(
    entry: parked.Entry,
    state: SavedSession,
    storages: Sequence[torch.UntypedStorage],
    backend: Backend,
) -> None:
    """The entry is locked, and has its record."""
    encoded = messages.encode(state)
    if len(encoded) > MAX_STATE_BYTES:
        raise NotParked(f"its plans and unsent replies are over {size_text(MAX_STATE_BYTES)}")
    total_bytes = _SIZE.size + len(encoded) + 2 * _CHECKSUM_BYTES
    total_bytes += sum(storage.nbytes() for storage in storages)
    checksum, unsynced_bytes = xxhash.xxh3_128(entry.key.encode()), 0
    with open(os.open(entry.draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:

        def put(data: bytes | memoryview) -> None:
            checksum.update(data)
            file.write(data)

        file.truncate(total_bytes)  # So that others who park meanwhile count it.
        _check_room(entry, total_bytes)
        put(_SIZE.pack(len(encoded)))
        put(encoded)
        put(checksum.digest())
        for storage, offset, size in _pieces(storages):
            is_host = storage.device.type == "cpu"
            put(_host(storage, offset, size) if is_host else backend.load(storage, offset, size))
            if (unsynced_bytes := unsynced_bytes + size) >= _AHEAD_BYTES:
                _advise(file, file.tell() - unsynced_bytes, unsynced_bytes, "DONTNEED")
                unsynced_bytes = 0
        put(checksum.digest())
        file.flush()
        os.fsync(file.fileno())
    entry.draft.replace(entry.data)
    stored.sync_folder(entry.data.parent)


def _host(storage: torch.UntypedStorage, offset: int, size: int) -> memoryview:
    return memory_at(storage.data_ptr() + offset, size)


def _advise(file: IO[bytes], start: int, size_bytes: int, advice: str) -> None:
    """Start reading or writing back a part, so that the disk works while another is copied."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fileno(), start, size_bytes, getattr(os, f"POSIX_FADV_{advice}"))


def _check_room(entry: parked.Entry, needed_bytes: int) -> None:
    folder = entry.data.parent
    if sum(each.size_bytes() for each in parked.entries(folder)) > MAX_TOTAL_BYTES:
        raise NotParked(
            f"with its {size_text(needed_bytes)}, the parked sessions in {folder} would pass their "
            f"limit of {size_text(MAX_TOTAL_BYTES)} on disk"
        )
    disk = shutil.disk_usage(folder)
    if needed_bytes > disk.free - min(MIN_FREE_BYTES, MIN_FREE_SHARE * disk.total):
        raise NotParked(
            f"there is too little disk space for its {size_text(needed_bytes)}: {folder} has "
            f"{size_text(disk.free)} free"
        )


class Reader:
    def __init__(self, entry: parked.Entry, file: IO[bytes]) -> None:
        self._file, self._checksum = file, xxhash.xxh3_128(entry.key.encode())
        self._total_bytes = os.fstat(file.fileno()).st_size

    def read_state(self) -> SavedSession:
        (size_bytes,) = _SIZE.unpack(self._read(_SIZE.size))
        if size_bytes > min(MAX_STATE_BYTES, self._total_bytes):
            raise Damaged
        encoded = self._read(size_bytes)
        self._check()
        state: SavedSession = _STATE.decode(encoded)
        return state

    def read_storages(
        self,
        storages: Sequence[torch.UntypedStorage],
        backend: Backend,
        on_progress: Callable[[int, int], None],
    ) -> None:
        asked_until = self._file.tell()
        for storage, offset, size in _pieces(storages):
            while asked_until < self._file.tell() + _AHEAD_BYTES:
                _advise(self._file, asked_until, _ADVICE_BYTES, "WILLNEED")
                asked_until += _ADVICE_BYTES
            if offset == 0:
                backend.expect_upload(storage)
            if storage.device.type == "cpu":
                self._fill(_host(storage, offset, size))
            else:
                backend.store(storage, offset, size, self._fill)
            on_progress(self._file.tell(), self._total_bytes)
        self._check()
        if self._file.read(1):
            raise Damaged

    def _fill(self, target: memoryview) -> None:
        if self._file.readinto(target) != len(target):  # type: ignore[attr-defined]
            raise Damaged
        self._checksum.update(target)

    def _read(self, size_bytes: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size_bytes)))
        return data

    def _check(self) -> None:
        if self._checksum.digest() != self._read(_CHECKSUM_BYTES):
            raise Damaged
