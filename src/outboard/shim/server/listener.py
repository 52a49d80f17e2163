"""Accept the shim's clients, each in a process of its own. This one never touches CUDA."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import time
from collections.abc import Callable

from outboard.errors import CannotServe, ProtocolError
from outboard.remote.sockets import tune
from outboard.shim.calls import TABLE_HASH
from outboard.shim.server import libraries
from outboard.shim.server.session import Conversation
from outboard.wire import proof

MAX_SESSIONS = 64
HANDSHAKE_SECONDS = 10
_DIE_WITH_PARENT = 1  # prctl's PR_SET_PDEATHSIG.


def check_driver() -> None:
    """Loading it starts nothing, and so survives a fork."""
    libraries.load("libcuda.so.1")


def serve(
    server: socket.socket, token: str, log: Callable[[str], None], until_closed: int | None = None
) -> None:
    """Serve until SIGINT or SIGTERM, or until the descriptor `until_closed` has input."""
    children: set[int] = set()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watched = [server.fileno(), *([] if until_closed is None else [until_closed])]
    with contextlib.suppress(KeyboardInterrupt):
        while until_closed not in (ready := select.select(watched, [], [], 0.2)[0]):
            for pid in list(children):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    children.remove(pid)
                    log(f"session {pid} ended, with {os.waitstatus_to_exitcode(ended[1])}")
            if ready:
                with contextlib.suppress(OSError), server.accept()[0] as connection:
                    if len(children) >= 2 * MAX_SESSIONS:  # The second half only refuse.
                        continue
                    if pid := os.fork():
                        children.add(pid)
                    else:
                        server.close()
                        has_room = len(children) < MAX_SESSIONS
                        os._exit(_be_a_session(connection, token, has_room, log))


def _be_a_session(
    connection: socket.socket, token: str, has_room: bool, log: Callable[[str], None]
) -> int:
    try:
        ctypes.CDLL(None).prctl(_DIE_WITH_PARENT, signal.SIGKILL)
        tune(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if refusal := _greet(connection, token, has_room):
            log(f"refused a client: {refusal}")
            return 0
        log(f"session {os.getpid()} opened")
        connection.settimeout(None)
        Conversation(connection).serve()
        return 0
    except (OSError, KeyboardInterrupt, ProtocolError, CannotServe):
        return 1
    except BaseException:  # It must never return into the listener's loop.
        return 2


def _greet(connection: socket.socket, token: str, has_room: bool) -> str:
    """Return why the client is turned away, if it is. An answer with no text is a welcome."""
    challenge, deadline = proof.Challenge(proof.SHIM, token), time.monotonic() + HANDSHAKE_SECONDS
    connection.sendall(challenge.opening)
    try:
        while missing := challenge.missing_bytes:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (data := connection.recv(missing)):
                raise ConnectionResetError
            challenge.feed(data)
    except ProtocolError as error:
        return str(error)
    verdict, hello = challenge.verdict()
    if hello is None:
        connection.sendall(verdict)
        return "The token is wrong."
    refusal = "" if has_room else f"It has its limit of {MAX_SESSIONS} sessions."
    if hello != TABLE_HASH.encode():
        refusal = "It is another release of outboard. Install the same on both sides."
    connection.sendall(verdict + proof.with_length(refusal.encode()))
    return refusal
