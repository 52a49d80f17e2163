"""Read uploads back from the device for the upload cache, once they are known to be weights.

An upload that is converted on its way to a weight may be freed before that is known. So its bytes
are set aside first, in memory only. `device/csrc/session/weights.h` decides all this.
"""

import contextlib
from collections.abc import Iterator

import psutil

from outboard.server.backends.base import Backend
from outboard.server.memory.storages import Poisoned, Storages
from outboard.server.memory.upload_cache import UploadCache
from outboard.wire.caching import DropAside, Keep, KeepAside, KeepCommand, SetAside
from outboard.wire.frames import CHUNK_BYTES

MAX_ASIDE_BYTES = 2 << 30


class CacheWriter:
    def __init__(self, backend: Backend, storages: Storages, cache: UploadCache | None) -> None:
        self._backend, self._storages, self._cache = backend, storages, cache
        self._aside: dict[int, list[bytes]] = {}
        self._aside_bytes = 0

    def perform(self, command: KeepCommand) -> None:
        if self._cache is None:
            return
        match command:
            case Keep():
                for piece in self._read(command, self._cache):
                    self._cache.keep(piece)
            case SetAside():
                room_bytes = min(MAX_ASIDE_BYTES, psutil.virtual_memory().available // 4)
                if self._aside_bytes + command.size_bytes <= room_bytes:
                    self._aside[command.number] = list(map(bytes, self._read(command, self._cache)))
                    self._aside_bytes += sum(map(len, self._aside[command.number]))
            case KeepAside():
                for data in self._aside.pop(command.number, ()):
                    self._cache.keep(data)
                    self._aside_bytes -= len(data)
            case DropAside():
                self._aside, self._aside_bytes = {}, 0

    def _read(self, run: Keep | SetAside, cache: UploadCache) -> Iterator[memoryview]:
        end = run.offset_bytes + run.size_bytes
        with contextlib.suppress(Poisoned, ValueError):  # The storage is poisoned, or was resized.
            storage = self._storages.span(run.slot, run.offset_bytes, run.size_bytes)
            for start in range(run.offset_bytes, end, CHUNK_BYTES):
                if cache.has_room_for(size := min(CHUNK_BYTES, end - start)):
                    yield self._backend.load(storage, start, size)
