"""One client's session, in a process of its own. All its memory returns when that ends."""

import functools
import gc
import os
import socket
import time
import traceback
import warnings
from typing import NoReturn

import msgspec
import torch

from outboard import parked
from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.backends.cpu import CpuBackend
from outboard.server.backends.cuda import CudaBackend
from outboard.server.operations import custom, triton_kernels
from outboard.server.options import Options
from outboard.server.session import control
from outboard.server.session.channel import Channel
from outboard.server.session.frame_loop import FrameLoop
from outboard.server.session.parking import Lost, NotRestored, Parking
from outboard.server.session.snapshot import NotParked
from outboard.server.session.watchers import Watchers
from outboard.wire import handshake
from outboard.wire.frames import Kind

_PROGRESS_SECONDS = 0.1


def run_session(
    name: str,
    client: handshake.Hello,
    connection: socket.socket | None,
    listener: socket.socket,
    entry: parked.Entry,
    options: Options,
) -> NoReturn:
    """With no connection, restore the session from its entry. Its client then resumes it."""
    gc.set_threshold(100_000)  # A frame makes hundreds of lists, and none is in a cycle.
    warnings.filterwarnings("ignore", control.EXPECTED_WARNING)
    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")  # The client says it.
    custom.offer(options.imports, options.facts.imported)
    triton_kernels.allow(options.facts.allows_kernels)
    record = None if connection else entry.read()
    channel = _open_channel(name, connection, record.reason if record else "", options)
    parking = Parking(entry, client, options)
    watchers = Watchers(channel, listener, parking, options)
    channel.flush()

    def open_loop() -> tuple[FrameLoop, Backend]:
        backend = _open_backend(options)
        loop = FrameLoop(channel, backend, options.cache)
        loop.groups.end_session = functools.partial(watchers.close, Kind.CLOSE)
        parking.has_peers = loop.groups.has_peers
        return loop, backend

    try:
        with torch.inference_mode():  # Autograd is the client's.
            if connection:
                watchers.start(has_client=True)
                loop, backend = open_loop()
            else:
                loop, backend = parking.restore(open_loop, _Progress(listener, watchers).tell)
                watchers.start(has_client=False)
                control.report(listener, control.RESTORED)
            if not loop.serve():
                watchers.note_writing()
                parking.park(loop, backend)
                watchers.close(Kind.PARKED, watchers.reason, control.ON_DISK)
        reason, exit_code = "the client left", 0
    except NotParked as problem:
        watchers.give_up(str(problem))
    except NotRestored as problem:
        _end(listener, str(problem), control.ON_DISK)
    except Lost as loss:
        _end(listener, str(loss))
    except ProtocolError as error:
        reason, exit_code = f"the server could not follow the client: {error}", 1
    except DeviceBroken as error:
        reason, exit_code = f"the device failed: {error}", control.DEVICE_FAILED
    except Exception as error:
        traceback.print_exc()
        reason, exit_code = f"the server failed: {type(error).__name__}: {error}", 1
    if watchers.reason and exit_code:
        parking.give_up(reason)
    elif watchers.reason:
        parking.discard()
    # The client learns the reason from the listener, which adds what the kernels printed.
    _end(listener, reason, exit_code)


def _open_channel(
    name: str, connection: socket.socket | None, parked_because: str, options: Options
) -> Channel:
    total_bytes = min(gpu.total_bytes for gpu in options.facts.gpus)
    budget_bytes = int((options.memory_fraction or 1) * total_bytes)
    welcome = handshake.Welcome(
        str(torch.__version__), options.facts, name, budget_bytes, None, parked_because
    )
    first = msgspec.structs.replace(
        welcome, cached=options.cache.hints() if options.cache and connection else None
    )
    if connection is None:  # Start with one that is broken.
        connection, other_end = socket.socketpair()
        other_end.close()
    spins = options.facts.type == "cuda"  # A CPU's own kernels need the cores.
    return Channel(connection, handshake.encode(first), handshake.encode(welcome), spins)


def _open_backend(options: Options) -> Backend:
    first = torch.device(options.device)
    if first.type == "cpu":
        return CpuBackend(len(options.chosen), options.memory_fraction)
    devices = [torch.device("cuda", (first.index or 0) + n) for n in options.chosen]
    return CudaBackend(devices, options.memory_fraction)


def _end(listener: socket.socket, reason: str, exit_code: int = 0) -> NoReturn:
    control.report(listener, control.ENDED + reason)
    os._exit(exit_code)


class _Progress:
    def __init__(self, listener: socket.socket, watchers: Watchers) -> None:
        self._listener, self._watchers, self._due = listener, watchers, 0.0

    def tell(self, done_bytes: int, total_bytes: int) -> None:
        if time.monotonic() >= self._due:
            if self._watchers.is_told_to_stop():
                raise NotRestored("the server was stopped")
            control.report(self._listener, f"{control.PROGRESS}{done_bytes} {total_bytes}")
            self._due = time.monotonic() + _PROGRESS_SECONDS
