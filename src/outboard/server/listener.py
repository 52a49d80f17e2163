"""Accept connections, and hand those with the token to a session.

This process imports torch so that sessions start at once, but it never computes and never
touches CUDA: neither survives a fork. It has one thread, for the same reason.
"""

import gc
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from outboard.errors import ProtocolError
from outboard.server.children import Children, Log
from outboard.server.session import Options
from outboard.wire import handshake, shim
from outboard.wire.address import Address

# With MAX_HELLO_BYTES, all that a connection can cost before it has shown the token.
HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 128
_NOT_THE_SHIM = (
    "This is the PyTorch device's port. The CUDA shim uses RGPU_SERVER, port "
    f"{shim.DEFAULT_PORT}, and `outboard shim serve`."
)


@dataclass
class _Visitor:
    peer: Address
    deadline: float
    data: bytes = b""


class Listener:
    def __init__(
        self, server: socket.socket, token: str, options: Options, max_sessions: int, log: Log
    ) -> None:
        self._server, self._token, self._log = server, token, log
        self._selector = selectors.DefaultSelector()
        self._visitors: dict[socket.socket, _Visitor] = {}  # The oldest is first.
        self._children = Children(options, max_sessions, self._selector, log)
        self._is_stopping = False
        self._signals, self._signal_writer = socket.socketpair()

    def serve(self, on_ready: Callable[[], None], until_closed: int | None = None) -> None:
        """Serve until SIGINT or SIGTERM, or until the descriptor `until_closed` has input."""
        self._server.setblocking(False)
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda *_: self._stop())
        self._selector.register(self._server, selectors.EVENT_READ, self._accept)
        self._selector.register(self._signals, selectors.EVENT_READ, self._reap)
        if until_closed is not None:
            self._selector.register(until_closed, selectors.EVENT_READ, self._stop)
        gc.freeze()  # Or each session's collector would copy all the pages that they share.
        on_ready()
        try:
            while not self._is_stopping:
                for key, _ in self._selector.select(timeout=1 if self._visitors else None):
                    key.data()
                for connection, visitor in list(self._visitors.items()):
                    if time.monotonic() > visitor.deadline:
                        self._dismiss(connection)
        finally:
            self._server.close()
            self._children.stop_all()

    def _stop(self) -> None:
        self._is_stopping = True

    def _reap(self) -> None:
        self._signals.recv(4096)
        self._children.reap()

    def _accept(self) -> None:
        try:
            connection, peer = self._server.accept()
        except OSError:
            return
        if len(self._visitors) >= MAX_HANDSHAKES:
            self._dismiss(next(iter(self._visitors)))
        connection.setblocking(False)
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        self._visitors[connection] = _Visitor(Address(*peer[:2]), deadline)
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._hear(connection))

    def _dismiss(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._visitors[connection]
        connection.close()

    def _hear(self, connection: socket.socket) -> None:
        visitor = self._visitors.get(connection)
        if visitor is None:
            return
        try:
            received = connection.recv(_missing_bytes(visitor))
            visitor.data += received
            if visitor.data.startswith(shim.MAGIC):
                connection.send(shim.answer(_NOT_THE_SHIM))
                connection.recv(
                    shim.MAX_HELLO_BYTES
                )  # To close with it unread would reset the answer.
            if received and _missing_bytes(visitor):
                return
            if received:
                self._answer(connection, visitor)
        except BlockingIOError:
            return
        except (OSError, ProtocolError):
            pass
        self._dismiss(connection)

    def _answer(self, connection: socket.socket, visitor: _Visitor) -> None:
        wish = None
        try:
            hello = handshake.decode_hello(visitor.data)
            wish, refusal = hello.wish, handshake.judge(hello, self._token, str(torch.__version__))
        except handshake.OtherProtocol:
            refusal = handshake.Refusal("It is another release of outboard.", "Install the same.")
        if refusal is None and wish is None:
            refusal = self._children.start(connection, visitor.peer, hello.gpus)
        elif refusal is None and wish is not None:
            refusal = self._children.grant(wish, connection, visitor.peer)
        if refusal:
            if not isinstance(wish, handshake.End):
                self._log(f"refused {visitor.peer}: {refusal.cause}", False)
            connection.send(handshake.encode(refusal))


def _missing_bytes(visitor: _Visitor) -> int:
    return handshake.missing_bytes(visitor.data, handshake.MAX_HELLO_BYTES)
