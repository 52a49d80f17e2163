"""Give each try of a command the same input.

A file is read again from where it was, and a terminal is simply asked again. What comes through a
pipe is recorded. Only what the command has read is taken out of that pipe, since the rest may be
for the next command of a shell loop.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import stat
import struct
import sys
import tempfile
import termios
import threading
from collections.abc import Callable, Iterator

MAX_RECORDED_BYTES = 1 << 30
_PIECE_BYTES = os.sysconf("SC_PAGE_SIZE")  # A pipe of this size has room only when it is empty.


class Input:
    def __init__(self) -> None:
        self.problem = ""  # Why it cannot be given again.
        self._start: int | None = None
        self._mode = self._recorded_bytes = 0
        with contextlib.suppress(OSError):
            self._mode = os.fstat(0).st_mode
            self._start = os.lseek(0, 0, os.SEEK_CUR)
        self._is_stream = stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode)
        if self._is_stream and sys.platform != "linux":
            self.problem, self._is_stream = "only on Linux is a pipe recorded", False
        if self._is_stream:
            self._record, self._scratch = tempfile.TemporaryFile(buffering=0), os.pipe()  # noqa: SIM115

    @contextlib.contextmanager
    def given(self) -> Iterator[tuple[int | None, Callable[[], None]]]:
        """Yield the command's stdin, and what to call once it has started."""
        if not self._is_stream:
            if self._start is not None:
                os.lseek(0, self._start, os.SEEK_SET)
            yield None, lambda: None
            return
        (reader, writer), (stop, stopper) = os.pipe(), os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
        feeder = threading.Thread(target=self._feed, args=(writer, stop), daemon=True)
        try:
            yield reader, feeder.start
        finally:
            os.close(stopper)
            feeder.join() if feeder.ident else os.close(writer)
            os.close(reader)
            os.close(stop)

    def _feed(self, writer: int, stop: int) -> None:
        try:
            for at in range(0, self._recorded_bytes, _PIECE_BYTES):
                piece = os.pread(self._record.fileno(), _PIECE_BYTES, at)
                if _hand_over(piece, writer, stop) < len(piece):
                    return
            while stop not in select.select([0, stop], [], [])[0] and (piece := self._peek()):
                taken = _hand_over(piece, writer, stop)
                self._add(os.read(0, taken))
                if taken < len(piece):
                    return
        except OSError as error:
            self.problem = f"reading it failed: {error.strerror}"
        finally:
            os.close(writer)

    def _peek(self) -> bytes:
        if stat.S_ISSOCK(self._mode):
            with socket.socket(fileno=os.dup(0)) as source:
                return source.recv(_PIECE_BYTES, socket.MSG_PEEK)
        libc = ctypes.CDLL(None, use_errno=True)
        if (count := libc.tee(0, self._scratch[1], ctypes.c_size_t(_PIECE_BYTES), 0)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return os.read(self._scratch[0], count)

    def _add(self, piece: bytes) -> None:
        if self._recorded_bytes + len(piece) > MAX_RECORDED_BYTES:
            self.problem = f"it read over {MAX_RECORDED_BYTES >> 30} GB from a pipe"
        if not self.problem:
            written = 0
            with contextlib.suppress(OSError):
                written = self._record.write(piece)
            self._recorded_bytes += written
            if written < len(piece):
                self.problem = "the temporary folder had no room for it"


def _hand_over(piece: bytes, writer: int, stop: int) -> int:
    """Wait until the command has read it all, or has ended. Return how much it read."""
    os.write(writer, piece)
    select.select([stop], [writer], [])
    unread: int = struct.unpack("i", fcntl.ioctl(writer, termios.FIONREAD, bytes(4)))[0]
    return len(piece) - unread
