"""Try a server in the protocol itself, so that torch need not be imported."""

import contextlib
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from outboard.errors import CannotDeploy, ProtocolError, Refused, ServerUnreachable
from outboard.remote.dial import dial
from outboard.wire import frames, handshake, messages, plans
from outboard.wire.address import Address

CHECK_SECONDS = 120  # Starting CUDA can be slow.
_PINGS = 3
_NUMBERS = (1.5, -2.0, 4.0)
_FLOATS = struct.Struct("<3f")


def check_tunnel(address: Address, token: str) -> None:
    """Asking to end a session that does not exist gets an answer, and starts no process."""
    try:
        with contextlib.suppress(Refused):
            dial(address, token, handshake.Hello("", True, handshake.End("")))
    except ServerUnreachable as error:
        raise CannotDeploy(
            "The server runs, but nothing reaches it through the tunnel.",
            "The host's sshd may forbid forwarding: ask for AllowTcpForwarding and "
            "AllowStreamLocalForwarding. If it allows only the first, give --remote-port 0. "
            "`outboard run --on-host` needs neither.",
        ) from error


def check_operation(address: Address, token: str) -> handshake.DeviceFacts:
    check_tunnel(address, token)
    connection, welcome = dial(address, token, handshake.Hello("", True))
    try_session(connection)
    return welcome.device


def try_session(connection: socket.socket) -> float:
    """Negate three numbers in a new session, and end it. Return the round trip in seconds."""
    row = plans.Layout(plans.DTYPE_NAMES.index("float32"), (3,), (1,))
    digest = plans.schema_digest("aten::neg(Tensor self) -> Tensor")
    negation = [
        messages.Allocate(0, _FLOATS.size),
        messages.Write(0, 0, _FLOATS.size, _FLOATS.pack(*_NUMBERS)),
        messages.Define(messages.FIRST_PLAN, plans.Operation("aten::neg", digest, (row,)), (row,)),
        [messages.FIRST_PLAN, 0, 1],
        messages.Read(1, 0, _FLOATS.size),
    ]
    try:
        with contextlib.closing(_Session(connection)) as session:
            if session.ask(negation) != _FLOATS.pack(*(-n for n in _NUMBERS)):
                raise CannotDeploy(
                    "The server's device gave a wrong result for a simple operation."
                )
            return min(session.ping() for _ in range(_PINGS))
    except (OSError, EOFError, ProtocolError) as error:
        raise CannotDeploy(f"The server failed its check: {error}.") from error


class _Session:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(CHECK_SECONDS)
        self._connection, self._reader = connection, connection.makefile("rb")
        self._encoder, self._decoder, self._commands = frames.Encoder(), frames.Decoder(), 0

    def ask(self, commands: Sequence[Any]) -> bytes | None:
        """The last command must be a request. Return what it downloaded."""
        body, deadline = messages.encode(commands), time.monotonic() + CHECK_SECONDS
        header = self._encoder.header(frames.Kind.COMMANDS, len(body), self._commands + 1)
        self._connection.sendall(header + body)
        self._commands += len(commands)
        received: dict[frames.Kind, bytes] = {}
        while frames.Kind.REPLY not in received:
            if time.monotonic() > deadline:  # A session that hangs still sends heartbeats.
                raise TimeoutError(f"it hung at its first CUDA call, for {CHECK_SECONDS} s")
            found = self._decoder.feed(self._read(self._decoder.missing_bytes))
            assert found
            received[found.kind] = self._read(found.body_bytes)
        reply = messages.decode_reply(received[frames.Kind.REPLY])
        if isinstance(reply, messages.Failure):
            raise CannotDeploy(f"The server could not run an operation: {reply.text}")
        return received.get(frames.Kind.DOWNLOAD)

    def ping(self) -> float:
        started = time.monotonic()
        self.ask([messages.Synchronize()])
        return time.monotonic() - started

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) != size:
            raise EOFError("its session ended")
        return data

    def close(self) -> None:
        with self._connection, self._reader, contextlib.suppress(OSError):
            self._connection.settimeout(1)
            self._connection.sendall(self._encoder.header(frames.Kind.CLOSE, 0))
            self._reader.read(
                256
            )  # Until the session has gone, so that it is not counted as in use.
