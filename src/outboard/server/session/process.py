"""One client's session, in a process of its own. All its memory returns when that ends.

The session outlives its connection by the grace period. It is never ended for silence alone,
because a client that is paused in a debugger is silent too.
"""

import gc
import os
import select
import signal
import socket
import threading
import time
import traceback
import warnings
from typing import NoReturn

import msgspec
import torch

from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.backends.cpu import CpuBackend
from outboard.server.backends.cuda import CudaBackend
from outboard.server.operations import custom
from outboard.server.options import Options
from outboard.server.session import control
from outboard.server.session.channel import Channel
from outboard.server.session.frame_loop import FrameLoop
from outboard.wire import handshake
from outboard.wire.frames import HEARTBEAT_MILLISECONDS, Kind

_WATCH_SECONDS = 0.25


def run_session(
    name: str, connection: socket.socket, listener: socket.socket, options: Options
) -> NoReturn:
    gc.set_threshold(100_000)  # A frame makes hundreds of lists, and none is in a cycle.
    warnings.filterwarnings("ignore", control.EXPECTED_WARNING)
    warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")  # The client says it.
    custom.offer(options.imports, options.facts.imported)
    total_bytes = min(gpu.total_bytes for gpu in options.facts.gpus)
    budget_bytes = int((options.memory_fraction or 1) * total_bytes)
    welcome = handshake.Welcome(str(torch.__version__), options.facts, name, budget_bytes)
    first = msgspec.structs.replace(
        welcome, cached=options.cache.hints() if options.cache else None
    )
    spins = options.facts.type == "cuda"  # A CPU's own kernels need the cores.
    channel = Channel(connection, handshake.encode(first), handshake.encode(welcome), spins)
    channel.flush()
    _Watchers(channel, listener, options.grace_seconds).start()
    try:
        backend = _open_backend(options)
        with torch.inference_mode():  # Autograd is the client's.
            FrameLoop(channel, backend, options.cache).serve()
        _end(listener, "the client left")
    except ProtocolError as error:
        reason = f"the server could not follow the client: {error}"
    except DeviceBroken as error:
        _end(listener, f"the device failed: {error}", control.DEVICE_FAILED)
    except Exception as error:
        traceback.print_exc()
        reason = f"the server failed: {type(error).__name__}: {error}"
    # The client learns the reason from the listener, which adds what the kernels printed.
    _end(listener, reason, exit_code=1)


def _open_backend(options: Options) -> Backend:
    first = torch.device(options.device)
    if first.type == "cpu":
        return CpuBackend(len(options.chosen), options.memory_fraction)
    devices = [torch.device("cuda", (first.index or 0) + n) for n in options.chosen]
    return CudaBackend(devices, options.memory_fraction)


def _end(listener: socket.socket, reason: str, exit_code: int = 0) -> NoReturn:
    control.report(listener, control.ENDED + reason)
    os._exit(exit_code)


class _Watchers:
    """Two threads that go on while the main one is in a kernel."""

    def __init__(self, channel: Channel, listener: socket.socket, grace_seconds: float) -> None:
        self._channel, self._listener, self._grace_seconds = channel, listener, grace_seconds
        self._beat_now = threading.Event()
        self._close_reason = b""

    def start(self) -> None:
        # A handler would wait for the main thread, so a watching thread takes SIGTERM from a pipe.
        self._terminated, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.set_wakeup_fd(writer)
        for job in (self._send_heartbeats, self._watch_connections):
            threading.Thread(target=job, daemon=True).start()

    def _send_heartbeats(self) -> None:
        """This thread may block on a dead connection, so it does nothing else."""
        while not self._close_reason:
            self._channel.send_heartbeat()
            self._beat_now.wait(HEARTBEAT_MILLISECONDS / 1000)
            self._beat_now.clear()
        self._channel.send(Kind.CLOSE, self._close_reason)
        self._channel.flush()
        os._exit(0)

    def _watch_connections(self) -> None:
        was_connected = True
        watched = select.poll()
        watched.register(self._listener, select.POLLIN)
        watched.register(self._terminated, select.POLLIN)
        reason = "the server was stopped"
        while True:
            ready = dict(watched.poll(1000 * _WATCH_SECONDS))
            if self._terminated in ready:
                reason = "its process on the server was told to stop"
                break
            if ready:
                taken = control.take_connection(self._listener)
                if taken is None:
                    break
                self._channel.attach(*taken)
                self._beat_now.set()
            broken_at = self._channel.broken_at
            if broken_at and was_connected:
                control.report(self._listener, f"disconnected; kept for {self._grace_seconds:g} s")
            if broken_at and time.monotonic() - broken_at >= self._grace_seconds:
                _end(
                    self._listener,
                    f"its client was away for more than the grace period of "
                    f"{self._grace_seconds:g} s (RGPU_SESSION_GRACE)",
                )
            was_connected = broken_at is None
        control.report(self._listener, control.ENDED + reason)
        self._close_reason = reason.encode()
        self._beat_now.set()
        time.sleep(1)
        os._exit(0)
