"""Park this process's session, or restore one into it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable

import torch

from outboard import parked, private
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.operations import custom
from outboard.server.options import Options
from outboard.server.session import snapshot
from outboard.server.session.frame_loop import FrameLoop
from outboard.server.session.snapshot import NotParked
from outboard.wire.handshake import Hello

_LOCK_SECONDS = 2  # Another process may be looking at the lock.


class NotRestored(Exception):
    """The session stays parked. Its text says why."""


class Lost(Exception):
    """The parked session is gone. Its text says why."""


class Parking:
    def __init__(self, entry: parked.Entry, client: Hello, options: Options) -> None:
        self._entry, self._client, self._options = entry, client, options
        self._record: parked.Record | None = None
        self.has_peers: Callable[[], bool] = lambda: False

    def _lock(self) -> bool:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not (is_taken := self._entry.lock.take()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return is_taken

    def announce(self, reason: str) -> None:
        """From now on, any server tells the client to wait. Another thread may call this."""
        options, client = self._options, self._client
        self._record = parked.Record(
            os.getpid(),
            client.program,
            client.origin,
            reason,
            options.keep_seconds,
            options.code,
            str(torch.__version__),
            options.facts.type,
            len(options.chosen),
            options.facts.gpus[0].name,
        )
        try:
            private.make_folder(self._entry.data.parent)
            if not self._lock():
                raise NotParked("another process has locked its place on the disk")
            self._entry.write(self._record)
        except OSError as error:
            raise self._disk_failure(error) from None
        self._check_alone()  # Now, since it may be waiting for another rank.

    def _check_alone(self) -> None:
        if self.has_peers():
            raise NotParked("it is in a process group with other ranks")

    def _disk_failure(self, error: OSError) -> NotParked:
        return NotParked(f"the disk of {self._entry.data.parent} failed: {error.strerror}")

    def park(self, loop: FrameLoop, backend: Backend) -> None:
        self._check_alone()
        _synchronize(backend)
        if name := custom.changed_variable():
            raise NotParked(f"a custom operation keeps state of its own, in {name}")
        try:
            snapshot.write(self._entry, *loop.save(), backend)
        except OSError as error:
            raise self._disk_failure(error) from None
        if not self._entry.exists():  # It has been ended meanwhile.
            self._entry.delete()
        self._entry.unlock()

    def give_up(self, problem: str) -> None:
        """Leave only the reason, for a client that asks another server."""
        with contextlib.suppress(OSError):
            for path in (self._entry.draft, self._entry.data):
                path.unlink(missing_ok=True)
            if self._record and self._entry.exists():
                self._entry.write(dataclasses.replace(self._record, problem=problem.rstrip(".")))
        self._entry.unlock()

    def discard(self) -> None:
        self._entry.delete()
        self._entry.unlock()

    def restore(
        self,
        open_loop: Callable[[], tuple[FrameLoop, Backend]],
        on_progress: Callable[[int, int], None],
    ) -> tuple[FrameLoop, Backend]:
        """The session stays on the disk until all of it has been read and checked."""
        entry = self._entry
        try:
            if not self._lock():
                raise NotRestored("another process is working on it")
            with entry.data.open("rb") as file:
                reader = snapshot.Reader(entry, file)
                state = reader.read_state()
                loop, backend = open_loop()
                record, model = entry.read(), self._options.facts.gpus[0].name
                storages = loop.restore(state, is_same_model=bool(record and record.model == model))
                reader.read_storages(storages, backend, on_progress)
            backend.synchronize()
            entry.take()
            entry.delete()
            return loop, backend
        except snapshot.Damaged:
            entry.delete()
            raise Lost("it was parked, and its file on the host's disk is damaged") from None
        except FileNotFoundError:
            raise Lost("it was parked, and has been deleted or restored elsewhere") from None
        except (OSError, RuntimeError, MemoryError) as error:
            said = str(error).strip().partition("\n")[0] or "out of memory"
            raise NotRestored(said) from None
        finally:
            entry.unlock()


def _synchronize(backend: Backend) -> None:
    try:
        backend.synchronize()
    except RuntimeError as error:
        raise DeviceBroken(error) from error
