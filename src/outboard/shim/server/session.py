"""One client's calls, in order.

A queued call that fails poisons the session, as its program was told that it had succeeded. Work is
then skipped, and every wait returns that error, until each context that lost work has been ended.
"""

import ctypes
import os
import socket
import struct
import sys
import tempfile
import threading
import time
from typing import Any

from outboard.errors import CannotServe, ProtocolError
from outboard.shim.calls import FORWARDED
from outboard.shim.rows import HANDLES
from outboard.shim.server.blas_lt import BlasLt
from outboard.shim.server.dispatch import Handles, make_handler
from outboard.shim.server.images import Images
from outboard.shim.server.launches import Launches
from outboard.shim.server.libraries import Failed, call
from outboard.shim.server.modules import Modules
from outboard.shim.server.records import (
    ANSWER_LATER,
    ANSWER_NOW,
    HEARTBEAT,
    NOTICE,
    REPLY,
    read_records,
)
from outboard.shim.server.requests import Requests

MAX_OUTPUT_BYTES = 1 << 20  # In one reply. The rest goes with the next.
_LAUNCH_FAILED, _NOT_INITIALIZED = 719, 1
_CONTEXT = HANDLES.index("Context")
_ENDINGS = ("cuCtxDestroy", "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset")
_AS_THE_USER_KNOWS = {
    "launch": "A kernel launch",
    "launch_checked": "A kernel launch",
    "finish_stream": "A stream's synchronization",
    "finish_context": "The GPU's earlier work",
    "upload": "A copy to the device",
    "lt_matmul": "cublasLtMatmul",
}


class Session:
    def __init__(self, images: Images) -> None:
        self._handles = Handles()
        self._lt, launches = BlasLt(self._handles), Launches(self._handles)
        self._parts = self, Requests(self._handles), Modules(images), self._lt
        self._primaries: dict[int, int] = {}  # The driver's handle, by device.
        self._poison, self._poisoned = 0, set[int]()
        self._handlers = [
            launches.run
            if row.symbol in ("launch", "launch_checked")
            else make_handler(row, self._handles, self._own(row.symbol))
            for row in FORWARDED
        ]

    def _own(self, symbol: str) -> Any:
        return next((getattr(part, symbol) for part in self._parts if hasattr(part, symbol)), None)

    def run(
        self, number: int, waits: int, context: int, body: memoryview
    ) -> tuple[int, bool, list[Any]]:
        """Return the status, whether it is an earlier call's, and the results."""
        if number >= len(FORWARDED):
            raise ProtocolError(f"There is no call {number}.")
        if self._poison and FORWARDED[number].name not in _ENDINGS:
            if not waits:
                self._poisoned.add(context)
            return self._poison, True, []
        try:
            if context and context != self._handles.context:
                call("cuCtxSetCurrent", self._handles.find(context, _CONTEXT))
                self._handles.context = context
            return 0, False, self._handlers[number](body)
        except (struct.error, ValueError, ZeroDivisionError) as error:
            raise ProtocolError(
                f"A record of {FORWARDED[number].name} is malformed: {error}."
            ) from None
        except Failed as failure:
            status, *more = failure.args
        except CannotServe as error:
            print(f"outboard: {error}", file=sys.stderr, flush=True)
            status, more = _NOT_INITIALIZED, []
        if not waits:
            self._poison_with(FORWARDED[number].name, status, context)
        return status, False, more

    def _poison_with(self, name: str, status: int, context: int) -> None:
        self._poison = _LAUNCH_FAILED if name.startswith(("cublas", "lt_")) else status
        self._poisoned.add(context)
        print(
            f"outboard: {_AS_THE_USER_KNOWS.get(name, name)} failed on the server with error "
            f"{status}, after the CUDA shim had queued it. RGPU_BLOCKING=1 shows where.",
            file=sys.stderr,
            flush=True,
        )

    def drain(self) -> None:
        """At the program's exit: let its work end, and say what nobody saw."""
        for number, (kind, real, _) in self._handles.real.items():
            try:
                if kind == _CONTEXT:
                    call("cuCtxSetCurrent", real)
                    self._handles.context = number
                    call("cuCtxSynchronize")
            except Failed as failure:
                print(
                    f"outboard: The program's work on the GPU ended with error {failure.args[0]}.",
                    file=sys.stderr,
                    flush=True,
                )

    def _forget(self, real: int | None) -> None:
        for number in [
            n for n, found in self._handles.real.items() if found[:2] == (_CONTEXT, real)
        ]:
            self._handles.forget(number)
            self._lt.own_handles.pop(number, None)
            self._poisoned.discard(number)
        self._handles.context = 0
        self._poison *= bool(self._poisoned)

    def cuCtxCreate_v2(self, made: Any, flags: int, device: int) -> None:
        self._handles.context = 0  # The driver makes the new one current.
        call("cuCtxCreate_v2", made, flags, device)

    def cuCtxDestroy_v2(self, real: int) -> None:
        self._forget(real)
        call("cuCtxDestroy_v2", real)

    def cuDevicePrimaryCtxRetain(self, made: Any, device: int) -> None:
        self._handles.context = 0  # A new context belongs to no other.
        call("cuDevicePrimaryCtxRetain", made, device)
        self._primaries[device] = made[0]

    def cuDevicePrimaryCtxRelease_v2(self, device: int) -> None:
        self._forget(self._primaries.pop(device, None))
        call("cuDevicePrimaryCtxRelease_v2", device)

    def cuDevicePrimaryCtxReset_v2(self, device: int) -> None:
        call("cuDevicePrimaryCtxReset_v2", device)
        self.cuDevicePrimaryCtxRelease_v2(device)


class Conversation:
    """Carries a session over its connection. This process's stdout and stderr go to the client."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._is_idle, self._has_heard = False, False
        self._flush, self._relayed = ctypes.CDLL(None).fflush, {1: 0, 2: 0}
        for descriptor in self._relayed:
            with tempfile.TemporaryFile() as file:
                os.dup2(file.fileno(), descriptor)

    def serve(self, images: Images) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        run = Session(images).run
        for number, answer, context, body in read_records(self._read_into):
            outcome = run(number, answer, context, body)
            if answer == ANSWER_NOW:
                self._reply(*outcome)
            elif answer == ANSWER_LATER:
                self._notify(b"".join(outcome[2]))

    def _notify(self, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(REPLY.pack(NOTICE, 0, len(data), 0, 0) + data)

    def _read_into(self, target: memoryview) -> int:
        self._is_idle = True
        count = self._connection.recv_into(target)
        self._is_idle, self._has_heard = False, True
        return count

    def _beat(self) -> None:
        """Only while at work: a client that is idle reads nothing."""
        while True:
            time.sleep(1)
            if self._has_heard or not self._is_idle:
                self._has_heard = False
                try:
                    with self._sending:
                        self._connection.sendall(HEARTBEAT)
                except OSError:
                    os._exit(0)  # Nobody waits for the kernel that is running.

    def _reply(self, status: int, is_poison: bool, pieces: list[Any]) -> None:
        self._flush(None)
        texts = [
            os.pread(descriptor, min(os.fstat(descriptor).st_size - done, MAX_OUTPUT_BYTES), done)
            for descriptor, done in self._relayed.items()
        ]
        self._relayed = {
            n: done + len(text)
            for (n, done), text in zip(self._relayed.items(), texts, strict=True)
        }
        size = sum(map(len, pieces))
        parts = [REPLY.pack(status, is_poison, size, *map(len, texts)), *pieces, *texts]
        with self._sending:
            for part in filter(len, parts) if size > 1 << 16 else [b"".join(parts)]:
                self._connection.sendall(part)
