"""Answer at a tunnel's socket while it leads to no server, and note what programs ask for.

So a parked session needs no process on the host, and its program's next use is still seen.
"""

import contextlib
import queue
import selectors
import socket
import threading
import time
from pathlib import Path

from outboard.errors import ProtocolError
from outboard.process.threads import start_thread
from outboard.wire import handshake, proof
from outboard.wire.address import SocketPath
from outboard.wire.handshake import End, Later, RankDied, Refusal

NEW_SESSION = ""
WANTED_SECONDS = 3  # A call that waits asks more often than this.
_ANSWER_SECONDS = 3


class Standby:
    def __init__(self, address: SocketPath, token: str) -> None:
        self.problem = ""  # Why no server can be had now.
        self.refusals: dict[str, Refusal] = {}  # By session.
        # The sessions to delete, each with an event to set when that is done.
        self.ended = queue.SimpleQueue[tuple[str, threading.Event]]()
        self.has_news = threading.Event()
        self._wanted_at: dict[str, float] = {}
        self._address, self._token = address, token
        self._server: socket.socket | None = None

    def listen(self) -> None:
        """Take the socket's path, also from a forward that has failed."""
        Path(self._address.path).unlink(missing_ok=True)
        server = self._server = socket.create_server(self._address.path, family=socket.AF_UNIX)
        start_thread(lambda: self._serve(server))

    def wanted(self) -> list[str]:
        """Return the sessions that a call waits for now."""
        since = time.monotonic() - WANTED_SECONDS
        recent = [name for name, at in list(self._wanted_at.items()) if at > since]
        return [name for name in recent if name not in self.refusals]

    def close(self) -> None:
        self._server = None

    def _serve(self, server: socket.socket) -> None:
        with server, selectors.DefaultSelector() as watched:
            watched.register(server, selectors.EVENT_READ)
            while self._server is server:
                if watched.select(0.5):
                    with contextlib.suppress(OSError, ProtocolError):
                        self._greet(server.accept()[0])

    def _greet(self, connection: socket.socket) -> None:
        with connection:
            connection.settimeout(_ANSWER_SECONDS)
            challenge = proof.Challenge(proof.DEVICE, self._token)
            connection.sendall(challenge.opening)
            while challenge.missing_bytes:
                if not (data := connection.recv(challenge.missing_bytes)):
                    return
                challenge.feed(data)
            verdict, hello = challenge.verdict()
            connection.sendall(verdict)
            if hello is not None:
                connection.sendall(handshake.encode(self._answer(handshake.decode_hello(hello))))

    def _answer(self, hello: handshake.Hello) -> Refusal | Later:
        request = hello.request
        if isinstance(request, RankDied):
            return Refusal("No server is running.", "")
        name = request.session if request else NEW_SESSION
        if isinstance(request, End):
            self._wanted_at.pop(name, None)
            self.ended.put((name, is_deleted := threading.Event()))
            self.has_news.set()
            is_deleted.wait(0 if self.problem else _ANSWER_SECONDS)
            return Refusal("The session has been ended.", "")
        if refusal := self.refusals.pop(name, None):
            self._wanted_at.pop(name, None)
            return refusal
        is_wanted = request is None or request.is_wanted
        if is_wanted:
            self._wanted_at[name] = time.monotonic()
            self.has_news.set()
        if self.problem:
            return Later("delayed", self.problem)
        return Later("coming" if is_wanted else "parked")
