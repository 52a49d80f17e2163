"""This process's session: opened at first use, so that a fork after `import rgpu` works."""

import contextlib
import operator
import os
import socket
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from outboard import settings
from outboard.device.core import Link, core, notify
from outboard.device.interrupts import interrupts_held
from outboard.device.session.corrections import Corrections
from outboard.device.session.expected_failures import Doubts
from outboard.device.session.reconnect import Mender
from outboard.errors import ProtocolError, Refused, ServerUnreachable, printable
from outboard.remote.dial import dial
from outboard.wire import handshake, messages
from outboard.wire.address import Address, parse_address
from outboard.wire.caching import HINT_BYTES, key_of
from outboard.wire.token import find_token

_REDIAL_SECONDS = 0.25


@dataclass(frozen=True)
class Session:
    device: handshake.DeviceFacts
    link: Link
    mender: Mender
    torch_version: str
    handshake_seconds: float
    cached: frozenset[bytes]  # The starts of the keys in the server's upload cache.
    corrections: Corrections
    doubts: Doubts


# Each is called with a new session's device, before any operation can run on it.
on_connect: list[Callable[[handshake.DeviceFacts], None]] = []

# Which of the server's GPUs a new session asks for. None of them means all.
choose_gpus: Callable[[], tuple[int, ...]] = tuple

_lock = threading.RLock()
_lost_at: Address | None = None  # Where the last session was, if it was lost.
_session: Session | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def current() -> Session:
    """Return this process's session, and open it if there is none."""
    with _lock:
        return if_open() or _open()


def if_open() -> Session | None:
    with _lock:
        return _session if core.has_session() else None


def has_ever_connected() -> bool:
    return _session is not None


def reset() -> None:
    """End the session, if there is one. The next use of the device opens another."""
    global _lost_at
    with _lock:
        if session := if_open():
            _lost_at = session.mender.address if session.link.has_ended() else None
            try:
                session.mender.end("rgpu.reset() ended this tensor's session")
            finally:
                core.abandon_session()


def _dial(
    address: Address, token: str, hello: handshake.Hello, patience_seconds: float
) -> tuple[socket.socket, handshake.Welcome, float]:
    """Also return the seconds taken. A server that was lost may still be starting again."""
    global _lost_at
    deadline = time.monotonic() + (patience_seconds if address == _lost_at else 0)
    _lost_at, has_told = None, False
    while True:
        started = time.monotonic()
        try:
            return *dial(address, token, hello), time.monotonic() - started
        except ServerUnreachable:
            if time.monotonic() >= deadline:
                raise
        if not has_told:
            notify(f"Waiting for the server at {address}, for up to {patience_seconds:g} s.")
        has_told = True
        time.sleep(_REDIAL_SECONDS)


def _open() -> Session:
    address = parse_address(settings.OPSERVER.read(), settings.OPSERVER.name)
    patience_seconds, is_blocking = settings.RECONNECT_SECONDS.read(), settings.BLOCKING.read()
    ours = str(torch.__version__)
    may_differ = settings.ALLOW_VERSION_MISMATCH.read()
    token, hello = find_token(), handshake.Hello(ours, may_differ, gpus=choose_gpus())
    connection, welcome, seconds = _dial(address, token, hello, patience_seconds)
    hints, size = welcome.cached or b"", HINT_BYTES
    cached = frozenset(hints[at : at + size] for at in range(0, len(hints), size))
    mender = Mender(address, token, hello, welcome.session, patience_seconds)

    def hand_over() -> Session:
        global _session
        alarm, alarm_writer = os.pipe()
        count, is_cuda = len(welcome.device.gpus), welcome.device.type == "cuda"
        link = core.open_session(
            connection.detach(), alarm_writer, welcome.budget_bytes, count, is_cuda, is_blocking
        )
        _session = Session(
            welcome.device,
            link,
            mender,
            welcome.torch_version,
            seconds,
            cached,
            Corrections(welcome.device),
            Doubts(welcome.device),
        )
        if welcome.cached is not None:
            core.use_cache(welcome.cached)
        mender.watch(link, alarm)
        return _session

    with connection:
        if opened := if_open():  # A signal handler has used the device meanwhile.
            with contextlib.suppress(Refused, ServerUnreachable):
                ending = handshake.End(welcome.session)
                dial(address, token, msgspec.structs.replace(hello, wish=ending))
            return opened
        if handshake.release_of(welcome.torch_version) != handshake.release_of(ours):
            warnings.warn(
                f"The server at {address} has torch {welcome.torch_version}, and this program "
                f"{ours}. Operations whose schemas differ will fail.",
                stacklevel=1,
            )
        for prepare in on_connect:
            prepare(welcome.device)
        with interrupts_held():
            opened = hand_over()
    _configure_allocator()
    return opened


def _configure_allocator() -> None:
    """CUDA's out-of-memory error advises these variables, and the allocator is the server's."""
    for setting in settings.ALLOCATOR:
        if text := setting.read():
            if problem := ask(messages.ConfigureAllocator(text)):
                notify(printable(f"Warning: the server does not follow {setting.name}. {problem}"))
            return


def send(command: messages.Command) -> None:
    core.send(messages.encode(command))


def request(command: messages.Command) -> messages.Reply:
    return messages.decode_reply(core.request(messages.encode(command)))


def value_of(reply: bytes) -> Any:
    done = messages.decode_reply(reply)
    if not isinstance(done, messages.Done):
        raise ProtocolError(f"The server answered with {type(done).__name__}, not a value.")
    return done.value


def ask(command: messages.Command) -> Any:
    return value_of(core.request(messages.encode(command)))


def key_if_cached(piece: memoryview) -> bytes:
    """Return the key of a piece of an upload if the server should have it, or else nothing."""
    key = key_of(piece)
    return key if _session and key[:HINT_BYTES] in _session.cached else b""


def configure() -> None:
    """Send PyTorch's global settings. The core calls this when one has changed."""
    default_dtype: Any = str(torch.get_default_dtype()).removeprefix("torch.")
    deterministic: Any = torch.get_deterministic_debug_mode()
    switches = operator.attrgetter(*messages.BACKEND_SWITCHES)(torch.backends)
    send(messages.Configure(default_dtype, deterministic, switches))
