"""The accept loop, for the device's server and the shim's: take connections, check the token, and
fork a process for each session.

The listener has one thread, and never computes or touches CUDA: none of those survives a fork.
"""

import abc
import contextlib
import gc
import os
import selectors
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outboard.errors import ProtocolError
from outboard.wire import proof
from outboard.wire.address import HostPort

# With MAX_HELLO_BYTES, all that a connection can cost before it has proved the token.
HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 128
_IDLE_SECONDS = 3600

# Takes a line, and whether it is a session's own output rather than an event.
Log = Callable[[str, bool], None]


@dataclass(frozen=True)
class _Handshake:
    peer: str
    deadline: float
    challenge: proof.Challenge


class Listener(abc.ABC):
    def __init__(
        self, server: socket.socket, protocol: proof.Protocol, token: str, log: Log
    ) -> None:
        self.selector = selectors.DefaultSelector()  # Each key's data is the function to call.
        self.log = log
        self._server, self._protocol, self._token = server, protocol, token
        self._handshakes: dict[socket.socket, _Handshake] = {}  # The oldest is first.
        self._is_stopping = False
        self.interrupts = 0
        self.reap_at = 0.0  # By the wall clock. `reap` may make it sooner.
        self._signals, self._signal_writer = socket.socketpair()

    @abc.abstractmethod
    def answer(self, connection: socket.socket, peer: str, hello: bytes) -> None:
        """Serve a client that has the token. The listener then closes its copy of the socket."""

    @abc.abstractmethod
    def reap(self) -> None:
        """Collect the sessions that have ended. This runs at each signal, and at least hourly."""

    @abc.abstractmethod
    def stop_sessions(self) -> None: ...

    def serve(self, on_ready: Callable[[], None], until_closed: int | None = None) -> None:
        """Serve until SIGINT or SIGTERM, or until the descriptor `until_closed` has input."""
        self._server.setblocking(False)
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, lambda number, _: self.stop(number))
        self.selector.register(self._server, selectors.EVENT_READ, self._accept)
        self.selector.register(self._signals, selectors.EVENT_READ, self._take_signals)
        if until_closed is not None:
            self.selector.register(until_closed, selectors.EVENT_READ, self.stop)
        gc.freeze()  # Or each session's collector would copy all the pages that they share.
        on_ready()
        try:
            while not self._is_stopping:
                if time.time() >= self.reap_at:
                    self.reap_at = time.time() + _IDLE_SECONDS
                    self.reap()
                seconds = 1 if self._handshakes else min(self.reap_at - time.time(), _IDLE_SECONDS)
                for key, _ in self.selector.select(seconds):
                    key.data()
                for connection, handshake in list(self._handshakes.items()):
                    if time.monotonic() > handshake.deadline:
                        self._close(connection)
        finally:
            self._server.close()
            self.stop_sessions()

    def fork(
        self,
        connection: socket.socket | None,
        run_session: Callable[[], object],
        to_close: Sequence[socket.socket] = (),
    ) -> int:
        """Run a session in a child, which keeps only this connection. Return the child's id."""
        if process := os.fork():
            return process
        try:
            signal.set_wakeup_fd(-1)
            # Ctrl-C goes to the whole group. The listener ends its sessions in good order.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            # A copy left open here would hide the listener's exit from another session.
            watched = [key.fileobj for key in self.selector.get_map().values()]
            self.selector.close()
            for other in (*watched, *to_close):
                if isinstance(other, socket.socket) and other is not connection:
                    other.close()
            run_session()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(1)

    def stop(self, by_signal: int | None = None) -> None:
        self._is_stopping = True
        self.interrupts += by_signal == signal.SIGINT

    def _take_signals(self) -> None:
        self._signals.recv(4096)
        self.reap()

    def _accept(self) -> None:
        try:
            connection, peer = self._server.accept()
        except OSError:
            return
        if len(self._handshakes) >= MAX_HANDSHAKES:
            self._close(next(iter(self._handshakes)))
        connection.setblocking(False)
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        name = "a client of its socket" if isinstance(peer, str) else str(HostPort(*peer[:2]))
        challenge = proof.Challenge(self._protocol, self._token)
        self._handshakes[connection] = _Handshake(name, deadline, challenge)
        self.selector.register(connection, selectors.EVENT_READ, lambda: self._read(connection))
        with contextlib.suppress(OSError):  # The next read finds that the client has gone.
            connection.send(challenge.opening)

    def _close(self, connection: socket.socket) -> None:
        self.selector.unregister(connection)
        del self._handshakes[connection]
        connection.close()

    def _read(self, connection: socket.socket) -> None:
        handshake = self._handshakes.get(connection)
        if handshake is None:
            return
        try:
            received = connection.recv(handshake.challenge.missing_bytes)
            handshake.challenge.feed(received)
            if received and handshake.challenge.missing_bytes:
                return
            if received:
                self._check_token(connection, handshake)
        except BlockingIOError:
            return
        except proof.OtherVersion:
            self.log(f"refused {handshake.peer}: It is another release of outboard.", False)
        except (OSError, ProtocolError):
            pass
        self._close(connection)

    def _check_token(self, connection: socket.socket, handshake: _Handshake) -> None:
        verdict, hello = handshake.challenge.verdict()
        if hello is None:
            self.log(f"refused {handshake.peer}: The token is wrong.", False)
        connection.send(verdict)
        if hello is not None:
            self.answer(connection, handshake.peer, hello)
