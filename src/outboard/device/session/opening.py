"""Open a session at first use, so that a fork after `import rgpu` works. And end one on request."""

import contextlib
import functools
import os
import socket
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable

import msgspec
import torch

from outboard import settings
from outboard.credentials import find_token
from outboard.device import session
from outboard.device.core import Options, core, notify
from outboard.device.interrupts import interrupts_held
from outboard.device.session import progress, shutdown, slow_link, visible
from outboard.device.session.corrections import Corrections
from outboard.device.session.expected_failures import ExpectedFailures
from outboard.device.session.reconnect import Reconnector
from outboard.errors import ServerUnreachable, printable
from outboard.remote.dial import DIAL_SECONDS, NotYet, dial, end_session, origin
from outboard.runs import leftovers
from outboard.wire import handshake, messages
from outboard.wire.address import Address, parse_address
from outboard.wire.caching import HINT_BYTES

MAX_NAME_CHARS = 60
_REDIAL_SECONDS = 0.25

_lock = threading.RLock()
_own_servers: list[contextlib.AbstractContextManager[dict[str, str]]] = []
_lost_at: Address | None = None  # Where the last session was, if it was lost.


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def open_session(prepare: Callable[[handshake.DeviceFacts], None]) -> None:
    """`prepare` gets the server's device before any operation can run on it."""
    with _lock:
        if not core.has_session():
            _open(prepare)


def reset() -> None:
    """End the session, if there is one. The next use of the device opens another."""
    global _lost_at
    with _lock:
        if opened := session.if_open():
            server = opened.server
            is_lost = server.link.has_ended() or server.reconnector.has_timed_out
            _lost_at = server.reconnector.address if is_lost else None
            try:
                server.reconnector.end("rgpu.reset() ended this tensor's session")
            finally:
                core.abandon_session()


def _dial(
    address: Address, token: str, hello: handshake.Hello, reconnect_seconds: float
) -> tuple[socket.socket, handshake.Welcome, float]:
    """Also return the seconds taken. A server that was lost may still be starting again."""
    global _lost_at
    deadline = time.monotonic() + (reconnect_seconds if address == _lost_at else 0)
    _lost_at, has_told = None, False
    while True:
        started = time.monotonic()
        try:
            return *dial(address, token, hello), time.monotonic() - started
        except ServerUnreachable as error:
            if isinstance(error, NotYet) and error.later.state == "coming":
                deadline, has_told = time.monotonic() + max(reconnect_seconds, DIAL_SECONDS), True
            if time.monotonic() >= deadline:
                raise
        if not has_told:
            notify(f"Waiting for the server at {address}, for up to {reconnect_seconds:g} s.")
        has_told = True
        time.sleep(_REDIAL_SECONDS)


def _introduction() -> list[str]:
    """Only the program's file is named. Its arguments may hold a secret."""
    program = os.path.basename(sys.argv[0]) if sys.argv and os.path.isfile(sys.argv[0]) else ""
    names = (program or os.path.basename(sys.executable), origin())
    return [name.encode(errors="replace").decode()[:MAX_NAME_CHARS] for name in names]


def _start_own_server() -> None:
    """On the GPU's own host, the program gets a private server, which ends with it."""
    if (arguments := settings.OWN_SERVER.read()) and settings.OPSERVER.name not in os.environ:
        from outboard.runs.servers import private_server

        _own_servers.append(private_server(["serve-privately", *arguments]))
        os.environ.update(_own_servers[-1].__enter__())


def _open(prepare: Callable[[handshake.DeviceFacts], None]) -> None:
    _start_own_server()
    address = parse_address(settings.OPSERVER.read(), settings.OPSERVER.name)
    reconnect_seconds = settings.RECONNECT_SECONDS.read()
    flags = settings.BLOCKING, settings.KEEP_VALUES, settings.LAZY_READS
    is_blocking, keeps_values, has_lazy_reads = (flag.read() for flag in flags)
    options = Options(is_blocking, keeps_values, has_lazy_reads, settings.COMPRESS.read())
    ours, may_differ = str(torch.__version__), settings.ALLOW_VERSION_MISMATCH.read()
    token = find_token()
    hello = handshake.Hello(ours, may_differ, None, visible.picked(), *_introduction())
    connection, welcome, seconds = _dial(address, token, hello, reconnect_seconds)
    with connection:
        if core.has_session():  # A signal handler has used the device meanwhile.
            end_session(address, token, welcome.session, DIAL_SECONDS)
            return
        if handshake.release_of(welcome.torch_version) != handshake.release_of(ours):
            warnings.warn(
                f"The server at {address} has torch {welcome.torch_version}, and this program "
                f"{ours}. Operations whose schemas differ will fail.",
                stacklevel=1,
            )
        try:
            shown_gpus = visible.show(welcome.device)
            prepare(welcome.device)
        except Exception:  # The server would keep the session, and then park it.
            end_session(address, token, welcome.session, DIAL_SECONDS)
            raise
        reconnector = Reconnector(address, token, hello, welcome.session, reconnect_seconds)
        with interrupts_held():
            server = _take_over(connection, welcome, reconnector, seconds)
            device = welcome.device
            opened = session.Session(
                device, server, shown_gpus, Corrections(device), ExpectedFailures(device), options
            )
            reconnector.on_restored = functools.partial(_note_move, weakref.ref(opened))
            is_cuda = device.type == "cuda"
            core.open_session(opened, server.link, len(device.gpus), is_cuda, options)
            if welcome.cached is not None:
                core.use_cache(welcome.cached)
    leftovers.note(welcome.session)
    progress.start(server.link)
    slow_link.watch(server.link)
    shutdown.watch_worker()
    _configure_allocator()


def _note_move(opened: "weakref.ref[session.Session]", welcome: handshake.Welcome) -> None:
    if restored := opened():
        restored.device = msgspec.structs.replace(restored.device, gpus=welcome.device.gpus)


def _take_over(
    connection: socket.socket, welcome: handshake.Welcome, reconnector: Reconnector, seconds: float
) -> session.Server:
    alarm, alarm_writer = os.pipe()
    link = core.Link(connection.detach(), alarm_writer, welcome.budget_bytes)
    reconnector.watch(link, alarm)
    hints = welcome.cached or b""
    cached = frozenset(hints[at : at + HINT_BYTES] for at in range(0, len(hints), HINT_BYTES))
    return session.Server(link, reconnector, welcome.torch_version, seconds, cached)


def _configure_allocator() -> None:
    """CUDA's out-of-memory error advises these variables, and the allocator is the server's."""
    for setting in settings.ALLOCATOR:
        if text := setting.read():
            if problem := session.ask(messages.ConfigureAllocator(text)):
                notify(printable(f"Warning: the server does not follow {setting.name}. {problem}"))
            return
