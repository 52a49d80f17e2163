"""Move bytes into and out of a session's storages."""

from collections.abc import Callable

from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.commands.replies import Replies
from outboard.server.memory.storages import Storages
from outboard.wire import messages
from outboard.wire.frames import CHUNK_BYTES, Kind


class Transfers:
    def __init__(self, backend: Backend, storages: Storages, replies: Replies) -> None:
        self._backend, self._storages, self._replies = backend, storages, replies

    def store(self, slot: int, offset: int, size: int, fill: Callable[[memoryview], None]) -> None:
        """Take the body of an UPLOAD frame."""
        if self._storages.is_poisoned(slot):
            fill(memoryview(bytearray(size)))
            return
        try:
            storage = self._storages.span(slot, offset, size)
        except ValueError as error:
            raise ProtocolError(f"An upload does not fit: {error}.") from error
        try:
            self._backend.store(storage, offset, size, fill)
        except RuntimeError as error:  # The upload may be the first to meet a kernel's failure.
            raise DeviceBroken(error) from error

    def poison_upload(self, command: messages.Poison, number: int) -> None:
        """The user has seen the interrupt, so this failure is raised only if the tensor is read."""
        text = "it was interrupted halfway. Copy the data again."
        failure = messages.Failure(number, messages.Write.activity, "RuntimeError", text)
        self._storages.poison(command.slot, failure)

    def write(self, command: messages.Write) -> None:
        slot, data = command.slot, command.data
        if self._storages.is_poisoned(slot):
            if command.total_bytes != self._storages.size_bytes(slot):
                return
            self._storages.allocate(slot, command.total_bytes, self._backend.device(command.device))
        storage = self._storages.span(slot, command.offset_bytes, command.total_bytes)
        if len(data) > min(command.total_bytes, CHUNK_BYTES):
            raise ProtocolError("A Write has more data than it may.")

        def fill(target: memoryview) -> None:
            target[:] = data

        if data:
            self._backend.store(storage, command.offset_bytes, len(data), fill)
        else:
            self._backend.expect_upload(storage)

    def read(self, command: messages.Read, number: int) -> None:
        storage = self._storages.span(command.slot, command.offset_bytes, command.size_bytes)
        for done in range(0, command.size_bytes, CHUNK_BYTES):
            size = min(CHUNK_BYTES, command.size_bytes - done)
            data = self._backend.load(storage, command.offset_bytes + done, size)
            self._replies.send(Kind.DOWNLOAD, data, number, done)
