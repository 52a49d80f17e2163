"""This process's session: opened at first use, so that a fork after `import rgpu` works."""

import hashlib
import operator
import os
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from outboard import settings
from outboard.device.core import Link, core, notify
from outboard.device.corrections import Corrections
from outboard.device.interrupts import interrupts_held
from outboard.device.mender import Mender
from outboard.errors import ProtocolError, printable
from outboard.remote.dial import dial
from outboard.wire import handshake, messages
from outboard.wire.address import parse_address
from outboard.wire.token import find_token


@dataclass(frozen=True)
class Session:
    device: handshake.DeviceFacts
    link: Link
    mender: Mender
    torch_version: str
    handshake_seconds: float
    cached: frozenset[bytes]  # The starts of the digests in the server's upload cache.
    corrections: Corrections


# Each is called with a new session's device, before any operation can run on it.
on_connect: list[Callable[[handshake.DeviceFacts], None]] = []

_lock = threading.RLock()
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


def reset() -> None:
    """End the session, if there is one. The next use of the device opens another."""
    with _lock:
        if session := if_open():
            try:
                session.mender.end("rgpu.reset() ended this tensor's session")
            finally:
                core.abandon_session()


def _open() -> Session:
    address = parse_address(settings.OPSERVER.read(), settings.OPSERVER.name)
    patience_seconds, is_blocking = settings.RECONNECT_SECONDS.read(), settings.BLOCKING.read()
    ours = str(torch.__version__)
    hello = handshake.Hello(find_token(), ours, settings.ALLOW_VERSION_MISMATCH.read())
    started = time.monotonic()
    connection, welcome = dial(address, hello)
    seconds = time.monotonic() - started
    hints, size = welcome.cached or b"", handshake.HINT_BYTES
    cached = frozenset(hints[at : at + size] for at in range(0, len(hints), size))
    mender = Mender(address, hello, welcome.session, patience_seconds)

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
        )
        if welcome.cached is not None:
            core.use_cache()
        mender.watch(link, alarm)
        return _session

    with connection:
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


def digest_if_cached(piece: memoryview) -> bytes:
    """Return the digest of a piece of an upload if the server should have it, or else nothing."""
    cached = _session.cached if _session else ()
    digest = hashlib.sha256(piece).digest() if cached else b""
    return digest if digest[: handshake.HINT_BYTES] in cached else b""


def configure() -> None:
    """Send PyTorch's global settings. The core calls this when one has changed."""
    default_dtype: Any = str(torch.get_default_dtype()).removeprefix("torch.")
    deterministic: Any = torch.get_deterministic_debug_mode()
    switches = operator.attrgetter(*messages.BACKEND_SWITCHES)(torch.backends)
    send(messages.Configure(default_dtype, deterministic, switches))
