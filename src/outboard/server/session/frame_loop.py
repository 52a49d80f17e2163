"""A session's main thread: run each frame once, and acknowledge them now and then."""

import contextlib
import time

import torch

from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend
from outboard.server.executor.executor import Executor
from outboard.server.executor.saved import SavedExecutor
from outboard.server.memory.upload_cache import UploadCache
from outboard.server.session.channel import Channel, Disconnected, SavedChannel
from outboard.wire import messages, packing
from outboard.wire.frames import SERVER_TIMES, Header, Kind
from outboard.wire.plans import Record
from outboard.wire.repeats import Unpacker

# The client may run 65,536 commands or 32 MB ahead of the last acknowledgement.
ACK_EVERY_COMMANDS = 1024
ACK_EVERY_BYTES = 256 << 10
ACK_EVERY_SECONDS = 0.1  # Keeps the client's figures of our time fresh.
_BUDGET_SECONDS = 1.0
_UPLOADS = (Kind.UPLOAD, Kind.PACKED_UPLOAD, Kind.KEEP, Kind.CACHED)


class SavedSession(Record, frozen=True):
    executor: SavedExecutor
    channel: SavedChannel
    history: bytes
    times: tuple[float, float, int, float]


class FrameLoop:
    def __init__(self, channel: Channel, backend: Backend, cache: UploadCache | None) -> None:
        self._channel, self._backend, self._cache = channel, backend, cache
        self._executor, self._unpacker = Executor(backend, channel, cache), Unpacker()
        self.groups = self._executor.groups
        self._last_frame = self._acknowledged_command = self._unacknowledged_bytes = 0
        self._budget_bytes, self._budget_is_due, self._ack_is_due = 0, 0.0, 0.0
        self._running_seconds = self._receiving_seconds = self._arriving_seconds = 0.0
        self._arrived_bytes = 0
        self._has_released = False
        channel.on_idle, self._executor.on_new_budget = self._idle, self._tell_budget

    def serve(self) -> bool:
        """Return True if the client has left, and False once the channel has been stopped."""
        self._acknowledge()
        while True:
            try:
                if not self._take_frame():
                    return True
            except Disconnected:
                if not self._channel.wait_for_new_connection():
                    return False

    def save(self) -> tuple[SavedSession, list[torch.UntypedStorage]]:
        executor, storages = self._executor.save()
        history = bytes(self._unpacker.history)
        return SavedSession(executor, self._channel.save(), history, self._times()), storages

    def restore(self, saved: SavedSession, is_same_model: bool) -> list[torch.UntypedStorage]:
        self._channel.restore(saved.channel)
        self._unpacker, self._last_frame = Unpacker(saved.history), saved.channel.last_done
        self._running_seconds, self._receiving_seconds = saved.times[:2]
        self._arrived_bytes, self._arriving_seconds = saved.times[2:]
        return self._executor.restore(saved.executor, is_same_model)

    def _times(self) -> tuple[float, float, int, float]:
        return (
            self._running_seconds,
            self._receiving_seconds,
            self._arrived_bytes,
            self._arriving_seconds,
        )

    def _take_frame(self) -> bool:
        channel, waiting_since = self._channel, time.monotonic()
        header, is_repeat = channel.next_header()
        if header.kind is Kind.CLOSE:
            self.groups.leave_all()
            return False
        is_upload = header.kind in _UPLOADS
        if is_repeat:
            channel.read(header.body_bytes)
        elif is_upload:
            # The wait for a tensor's first piece may be the program's own, and not the link's.
            started = waiting_since if header.offset else time.monotonic()
            self._store(header)
            self._receiving_seconds += time.monotonic() - started
        elif header.kind is Kind.PACKED or header.kind is Kind.COMMANDS:
            self._run(header)
        else:
            raise ProtocolError(f"A client does not send {header.kind.name} frames.")
        if not is_repeat:
            channel.mark_done(header)
        self._last_frame, self._has_released = header.number, False
        self._unacknowledged_bytes += header.body_bytes
        if (
            is_repeat
            or is_upload
            or self._unacknowledged_bytes >= ACK_EVERY_BYTES
            or self._executor.last_command - self._acknowledged_command >= ACK_EVERY_COMMANDS
            or time.monotonic() >= self._ack_is_due
        ):
            self._acknowledge()
        return True

    def _run(self, header: Header) -> None:
        channel, executor = self._channel, self._executor
        if header.subject != executor.last_command + 1:
            raise ProtocolError(f"Command {header.subject} came after {executor.last_command}.")
        channel.confirm(header.offset)
        body: messages.Body = channel.read(header.body_bytes)
        started = time.monotonic()
        if header.kind is Kind.PACKED:
            body = self._unpacker.unpack(bytes(body))
        entries = messages.decode_entries(body)
        channel.allow_borrowing(all(map(messages.is_read, entries)))
        executor.run(entries)
        self._running_seconds += time.monotonic() - started

    def _store(self, header: Header) -> None:
        channel, cache = self._channel, self._cache
        channel.allow_borrowing(False)
        if header.kind is Kind.UPLOAD:
            self._executor.transfers.store(
                header.subject, header.offset, header.body_bytes, self._receive
            )
            return
        received = bytearray(header.body_bytes)
        self._receive(memoryview(received))
        body = bytes(received)
        data: bytes | memoryview = body
        if header.kind is Kind.PACKED_UPLOAD:
            data = packing.unpack(body)
        elif header.kind is Kind.CACHED:
            if (found := cache.fetch(body) if cache else None) is None:
                channel.hang_up(Kind.RESEND)
            data = found
        elif cache:
            cache.keep(body)

        def fill(target: memoryview) -> None:
            target[:] = data

        self._executor.transfers.store(header.subject, header.offset, len(data), fill)

    def _receive(self, target: memoryview) -> None:
        started = time.monotonic()
        self._channel.read_into(target)
        self._arriving_seconds += time.monotonic() - started
        self._arrived_bytes += len(target)

    def _acknowledge(self) -> None:
        now = time.monotonic()
        if now >= self._budget_is_due:
            self._budget_is_due = now + _BUDGET_SECONDS
            # After a device-side assert this fails too. The next operation or wait reports it.
            with contextlib.suppress(RuntimeError):
                self._budget_bytes = self._backend.budget_bytes()
        times = SERVER_TIMES.pack(*self._times())
        self._channel.send(Kind.ACK, times, self._last_frame, self._budget_bytes)
        self._acknowledged_command, self._unacknowledged_bytes = self._executor.last_command, 0
        self._ack_is_due = now + ACK_EVERY_SECONDS

    def _tell_budget(self) -> None:
        self._budget_is_due = 0
        self._acknowledge()

    def _idle(self) -> None:
        if not self._has_released:
            self._executor.drop_spares()
            self._backend.release_free_memory()
            self._has_released = True
        self._acknowledge()  # Keeps the budget fresh. The next heartbeat takes it along.
