"""Show a bar while an upload or a restore holds the program up. Only a terminal gets one."""

import contextlib
import itertools
import os
import sys
import threading
import time
from typing import TYPE_CHECKING

import torch

from outboard.device.core import Link
from outboard.wire.handshake import Later

if TYPE_CHECKING:
    from rich.progress import Progress

LOOK_SECONDS = 0.25
SHOW_AFTER_SECONDS = 1.5
# Less than this is a stream of batches, and the program will have its own bar for those.
MIN_PENDING_BYTES = 4 << 20
MIN_RESTORED_BYTES = 256 << 20


# The calls of Module.to() that are under way, the outermost first. It moves one tensor at a time.
moving: list[torch.nn.Module] = []


def _has_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty() and not os.environ.get("NO_COLOR"))


def start(link: Link) -> None:
    if _has_terminal():
        threading.Thread(target=_watch, args=(link,), name="rgpu-progress", daemon=True).start()


def _watch(link: Link) -> None:
    busy_since, before = None, 0
    while not link.has_ended():
        gauges = link.gauges()
        if gauges.uploading_bytes < MIN_PENDING_BYTES:
            busy_since, before = None, gauges.uploaded_bytes
        elif busy_since is None:
            busy_since = time.monotonic()
        elif time.monotonic() - busy_since >= SHOW_AFTER_SECONDS:
            _show(link, before)
        time.sleep(LOOK_SECONDS)


def _new_bar(title: str) -> "Progress":
    from rich import console, progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    quiet = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    screen = console.Console(stderr=True)
    bar = progress.Progress(f"rgpu: {title}", *columns, console=screen, **quiet)  # type: ignore[arg-type]
    bar.start()
    screen.show_cursor(True)  # The program may end, or be killed, while the bar is up.
    bar.add_task("")
    return bar


def _show(link: Link, before: int) -> None:
    with _new_bar("Uploading") as bar:
        (task,) = bar.task_ids
        while (gauges := link.gauges()).uploading_bytes > 0:
            done, pending = gauges.uploaded_bytes - before, gauges.uploading_bytes
            bar.update(task, completed=done, total=done + pending + _bytes_left_in_module())
            time.sleep(LOOK_SECONDS)


def _bytes_left_in_module() -> int:
    with contextlib.suppress(RuntimeError, IndexError):  # The moving thread goes on meanwhile.
        tensors = itertools.chain(moving[0].parameters(), moving[0].buffers())
        left = [tensor.nbytes for tensor in tensors if tensor.is_cpu]
        return sum(left[1:])  # The first is on its way, and counted.
    return 0


class RestoringBar:
    def __init__(self) -> None:
        self._bar: Progress | None = None

    def show(self, answer: Later | None) -> None:
        if answer is None or answer.total_bytes < MIN_RESTORED_BYTES:
            self.close()
        elif _has_terminal():
            bar = self._bar = self._bar or _new_bar("Restoring the session")
            bar.update(bar.task_ids[0], completed=answer.done_bytes, total=answer.total_bytes)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
