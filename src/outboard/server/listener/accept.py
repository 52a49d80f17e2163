"""Accept connections, and hand those with the token to a session.

This process imports torch so that sessions start at once, but it never computes and never
touches CUDA: neither survives a fork. It has one thread, for the same reason.
"""

import contextlib
import gc
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from outboard.errors import ProtocolError
from outboard.server import folders
from outboard.server.listener.supervisor import Children, Log
from outboard.server.memory import upload_cache
from outboard.server.session.process import Options
from outboard.wire import handshake, proof
from outboard.wire.address import HostPort

# With MAX_HELLO_BYTES, all that a connection can cost before it has proved itself.
HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 128
_EXPIRY_SECONDS = 3600


@dataclass(frozen=True)
class _Visitor:
    peer: str
    deadline: float
    challenge: proof.Challenge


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
        expiry_is_due = 0.0
        try:
            while not self._is_stopping:
                if time.time() >= expiry_is_due:
                    upload_cache.expire(folders.every_upload_cache())
                    expiry_is_due = time.time() + _EXPIRY_SECONDS
                for key, _ in self._selector.select(1 if self._visitors else _EXPIRY_SECONDS):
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
        name = "a client of its socket" if isinstance(peer, str) else str(HostPort(*peer[:2]))
        challenge = proof.Challenge(proof.DEVICE, self._token)
        self._visitors[connection] = _Visitor(name, deadline, challenge)
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._hear(connection))
        with contextlib.suppress(OSError):  # The next read finds that it has gone.
            connection.send(challenge.opening)

    def _dismiss(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._visitors[connection]
        connection.close()

    def _hear(self, connection: socket.socket) -> None:
        visitor = self._visitors.get(connection)
        if visitor is None:
            return
        try:
            received = connection.recv(visitor.challenge.missing_bytes)
            visitor.challenge.feed(received)
            if received and visitor.challenge.missing_bytes:
                return
            if received:
                self._answer(connection, visitor)
        except BlockingIOError:
            return
        except proof.OtherVersion:
            self._log(f"refused {visitor.peer}: It is another release of outboard.", False)
        except (OSError, ProtocolError):
            pass
        self._dismiss(connection)

    def _answer(self, connection: socket.socket, visitor: _Visitor) -> None:
        verdict, body = visitor.challenge.verdict()
        if body is None:
            self._log(f"refused {visitor.peer}: The token is wrong.", False)
            connection.send(verdict)
            return
        hello = handshake.decode_hello(body)
        wish, refusal = hello.wish, handshake.judge(hello, str(torch.__version__))
        connection.send(verdict)
        if refusal is None and wish is None:
            refusal = self._children.start(connection, visitor.peer, hello.gpus)
        elif refusal is None and wish is not None:
            refusal = self._children.grant(wish, connection, visitor.peer)
        if refusal:
            if not isinstance(wish, handshake.End):
                self._log(f"refused {visitor.peer}: {refusal.cause}", False)
            connection.send(handshake.encode(refusal))
