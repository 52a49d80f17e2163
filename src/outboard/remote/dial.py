"""Reach a server and shake hands with it, within a deadline."""

import concurrent.futures
import contextlib
import getpass
import hmac
import os
import socket
import threading
import time
from typing import Any

from outboard import settings
from outboard.errors import ProtocolError, Refused, ServerUnreachable
from outboard.remote.sockets import tune
from outboard.wire import handshake, proof
from outboard.wire.address import Address, SocketPath

DIAL_SECONDS = 7.0
_START_ONE = (
    "Start `outboard serve` there, set RGPU_OPSERVER to a running server, "
    "or try the program with `outboard run --local`."
)
_CHECK_PORT = "Check that RGPU_OPSERVER names the port that `outboard serve` printed."
_SET_TOKEN = "Set RGPU_TOKEN to the server's token: `outboard serve` says where that is kept."
_WRONG_TOKEN = handshake.Refusal("The token is wrong.", _SET_TOKEN)
_NO_TOKEN = handshake.Refusal("It needs a token, and none was found.", _SET_TOKEN)
_NOT_THE_DEVICE = (
    "This is the CUDA shim's port. PyTorch's device uses RGPU_OPSERVER, port "
    f"{settings.DEFAULT_PORT}, and `outboard serve`."
)


class WrongToken(Refused):
    """The server has another token, and so says nothing of any session."""


class SessionCrashed(Refused):
    """The session that was asked for died of its own work."""


class DeviceFailed(SessionCrashed):
    """The session died of a CUDA error."""


class OtherRelease(Refused):
    """The server speaks another version of the protocol."""


class NotAServer(ServerUnreachable):
    """Something listens at the address, and does not speak the protocol."""


class NotYet(ServerUnreachable):
    """The answer was to ask again."""

    later: handshake.Later


def origin() -> str:
    """Name this user and machine, for whoever looks after a host."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


def dial(
    address: Address, token: str, hello: handshake.Hello, seconds: float | None = None
) -> tuple[socket.socket, handshake.Welcome]:
    deadline = time.monotonic() + (seconds or DIAL_SECONDS)
    connection = _connect(address, deadline)
    try:
        answer = _greet(connection, address, token, hello, deadline)
        if isinstance(answer, handshake.Later):
            not_yet = NotYet(answer.cause or f"The server at {address} is not ready.")
            not_yet.later = answer
            raise not_yet
        if isinstance(answer, handshake.Refusal):
            if hello.request:
                kind = SessionCrashed if answer.has_crashed else Refused
                kind = WrongToken if answer is _WRONG_TOKEN else kind
                raise (DeviceFailed if answer.has_device_failed else kind)(answer.cause)
            cause = f"The server at {address} refused this program. {answer.cause}"
            raise Refused(cause, answer.next_step)
    except BaseException:
        connection.close()
        raise
    return connection, answer


def end_session(address: Address, token: str, session: str, seconds: float) -> None:
    """End a session, live or parked, if its server can be reached."""
    hello, deadline = handshake.Hello("", True, handshake.End(session)), time.monotonic() + seconds
    with contextlib.suppress(Refused):  # That is the answer.
        while time.monotonic() < deadline:
            with contextlib.suppress(ServerUnreachable):
                dial(address, token, hello, _seconds_until(deadline))
            if not isinstance(address, SocketPath):
                return
            time.sleep(0.05)  # A tunnel takes a moment to see that its server has gone.


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _look_up(address: Address, deadline: float) -> list[Any]:
    """Resolve the host in a thread, because the system's resolver takes no timeout."""
    if isinstance(address, SocketPath):
        return [(socket.AF_UNIX, socket.SOCK_STREAM, 0, "", address.path)]
    found = concurrent.futures.Future[list[Any]]()

    def resolve() -> None:
        try:
            found.set_result(socket.getaddrinfo(address.host, address.port, 0, socket.SOCK_STREAM))
        except (OSError, UnicodeError) as error:
            found.set_exception(error)

    try:
        threading.Thread(target=resolve, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts none at exit. The lookup then has no deadline.
        resolve()
    try:
        return found.result(_seconds_until(deadline))
    except (OSError, UnicodeError) as error:
        raise ServerUnreachable(
            f"Cannot find the host of {address}: {str(error) or 'no name server answered'}.",
            "Check the name in RGPU_OPSERVER, and your network or VPN.",
        ) from error


def _connect(address: Address, deadline: float) -> socket.socket:
    candidates = _look_up(address, deadline)
    errors: list[OSError] = []
    for tried, (family, kind, protocol, _, target) in enumerate(candidates):
        connection = None
        try:
            connection = socket.socket(family, kind, protocol)
            connection.settimeout(_seconds_until(deadline) / (len(candidates) - tried))
            connection.connect(target)
            tune(connection)
            return connection
        except OSError as error:
            errors.append(error)
            if connection:
                connection.close()
    if any(isinstance(error, ConnectionRefusedError | FileNotFoundError) for error in errors):
        raise ServerUnreachable(f"Nothing is listening at {address}.", _START_ONE) from errors[0]
    raise ServerUnreachable(
        f"Cannot reach {address}: {errors[0].strerror or errors[0]}.",
        "Check RGPU_OPSERVER, and your network or VPN.",
    ) from errors[0]


def _receive(connection: socket.socket, most_bytes: int, deadline: float) -> bytes:
    connection.settimeout(_seconds_until(deadline))
    if not (data := connection.recv(most_bytes)):
        raise ConnectionResetError
    return data


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        data += _receive(connection, size - len(data), deadline)
    return data


def _shake_hands(
    connection: socket.socket, token: str, hello: handshake.Hello, deadline: float
) -> handshake.Welcome | handshake.Refusal | handshake.Later:
    """With no token there is no session, since anyone could prove that they have that one."""
    ours, theirs = proof.new_opening(proof.DEVICE), b""
    connection.sendall(ours)
    while missing := proof.OPENING_BYTES - len(theirs):
        theirs += _receive(connection, missing, deadline)
        if theirs.startswith(proof.SHIM.magic):
            return handshake.Refusal(_NOT_THE_DEVICE, "")
        proof.check_opening(theirs, proof.DEVICE)
    connection.sendall(proof.prove(token, b"client", ours, theirs) + handshake.encode(hello))
    verdict = _read(connection, proof.PROOF_BYTES, deadline)
    if verdict == proof.REJECTION or not token:
        return _WRONG_TOKEN if token else _NO_TOKEN
    if not hmac.compare_digest(verdict, proof.prove(token, b"server", ours, theirs)):
        raise ProtocolError("It could not prove that it has the token, and was sent no data.")
    length = _read(connection, proof.LENGTH.size, deadline)
    size = proof.length_of(length, handshake.MAX_ANSWER_BYTES)
    return handshake.decode_answer(_read(connection, size, deadline))


def _greet(
    connection: socket.socket, address: Address, token: str, hello: handshake.Hello, deadline: float
) -> handshake.Welcome | handshake.Refusal | handshake.Later:
    try:
        return _shake_hands(connection, token, hello, deadline)
    except TimeoutError as error:
        raise NotAServer(
            f"Something listens at {address}, but it gave no answer in {DIAL_SECONDS:g} s.",
            f"{_CHECK_PORT} If it does, look at the server's output.",
        ) from error
    except OSError as error:
        raise ServerUnreachable(
            f"{address} closed the connection without an answer.",
            f"If that is a tunnel, nothing may be listening at its far end. {_START_ONE}",
        ) from error
    except proof.OtherVersion as error:
        raise OtherRelease(f"Cannot use the server at {address}. {error}") from None
    except ProtocolError as error:
        cause = f"What listens at {address} is not an outboard server. {error}"
        raise NotAServer(cause, _CHECK_PORT) from None
