"""Show a progress bar while a long upload holds the program up. Only a terminal gets one."""

import contextlib
import itertools
import os
import sys
import threading
import time
import traceback

import torch

from outboard.device import session
from outboard.device.core import Link
from outboard.wire.handshake import DeviceFacts

LOOK_SECONDS = 0.25
SHOW_AFTER_SECONDS = 1.5
# Less than this is a stream of batches, and the program will have its own bar for those.
MIN_PENDING_BYTES = 4 << 20


def _start(_: DeviceFacts) -> None:
    if sys.stderr and sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        threading.Thread(target=_watch, name="rgpu-progress", daemon=True).start()


def _watch() -> None:
    opened, busy_since, before = session.if_open(), None, 0
    while opened and not opened.link.has_ended():
        done, pending = opened.link.gauges()[3:]
        if pending < MIN_PENDING_BYTES:
            busy_since, before = None, done
        elif busy_since is None:
            busy_since = time.monotonic()
        elif time.monotonic() - busy_since >= SHOW_AFTER_SECONDS:
            _show(opened.link, before)
        time.sleep(LOOK_SECONDS)


def _show(link: Link, before: int) -> None:
    from rich import console, progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    quiet = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    screen = console.Console(stderr=True)
    with progress.Progress("rgpu: Uploading", *columns, console=screen, **quiet) as bar:  # type: ignore[arg-type]
        screen.show_cursor(True)  # The program may end, or be killed, while the bar is up.
        task = bar.add_task("")
        while (measured := link.gauges()[3:])[1] > 0:
            done, pending = measured[0] - before, measured[1]
            bar.update(task, completed=done, total=done + pending + _bytes_left_in_module())
            time.sleep(LOOK_SECONDS)


def _bytes_left_in_module() -> int:
    """Module.to() moves one tensor at a time, so only its caller's frame knows the whole."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    moving = [each for each in frames if each.f_code is torch.nn.Module._apply.__code__]
    if moving:
        with contextlib.suppress(RuntimeError, KeyError):  # That thread goes on meanwhile.
            module = moving[-1].f_locals["self"]
            tensors = itertools.chain(module.parameters(), module.buffers())
            left = [tensor.nbytes for tensor in tensors if tensor.is_cpu]
            return sum(left[1:])  # The first is on its way, and counted.
    return 0


def install() -> None:
    session.on_connect.append(_start)
