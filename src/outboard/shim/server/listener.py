"""The shim's listener: a process for each client. This one never touches CUDA."""

import contextlib
import ctypes
import os
import signal
import socket
from pathlib import Path

from outboard.remote.sockets import tune
from outboard.server import folders
from outboard.server.listener.accept import Listener, Log
from outboard.shim.calls import TABLE_HASH
from outboard.shim.server import libraries
from outboard.shim.server.images import Images
from outboard.shim.server.session import Conversation
from outboard.wire import proof

MAX_SESSIONS = 64
_DIE_WITH_PARENT = 1  # prctl's PR_SET_PDEATHSIG.


def check_driver() -> None:
    """Loading the driver starts nothing, and so survives a fork."""
    libraries.load("libcuda.so.1")


class ShimListener(Listener):
    def __init__(self, server: socket.socket, token: str, log: Log, modules: Path) -> None:
        super().__init__(server, proof.SHIM, token, log)
        self._sessions: set[int] = set()
        self._images = Images(modules, folders.name_for(token))

    def answer(self, connection: socket.socket, peer: str, hello: bytes) -> None:
        """The answer is why the client is refused. An empty one is a welcome."""
        refusal = ""
        if hello != TABLE_HASH.encode():
            refusal = "It is another release of outboard. Install the same on both sides."
        elif len(self._sessions) >= MAX_SESSIONS:
            refusal = f"It has its limit of {MAX_SESSIONS} sessions."
        connection.send(proof.with_length(refusal.encode()))
        if refusal:
            self.log(f"refused {peer}: {refusal}", False)
            return
        process = self.fork(connection, lambda: _run_session(connection, self._images))
        self._sessions.add(process)
        self.log(f"session {process} opened", False)

    def reap(self) -> None:
        for process in list(self._sessions):
            has_ended, status = os.waitpid(process, os.WNOHANG)
            if has_ended:
                self._sessions.remove(process)
                code = os.waitstatus_to_exitcode(status)
                self.log(f"session {process} ended, with {code}", False)

    def stop_sessions(self) -> None:
        for process in self._sessions:
            os.kill(process, signal.SIGKILL)


def _run_session(connection: socket.socket, images: Images) -> None:
    ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, signal.SIGKILL)
    with contextlib.suppress(ConnectionError, TimeoutError):  # The client has gone.
        connection.setblocking(True)
        tune(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        Conversation(connection).serve(images)
