"""Pass a command's output on byte for byte, and read it on the way."""

import contextlib
import fcntl
import os
import pty
import select
import subprocess
import termios
import threading
import time
import tty

from outboard.explain.scanner import Findings, Scanner

TAIL_BYTES = 16 << 10
_LINGER_SECONDS = 2  # A process that the command left behind may keep the stream open.
_PIECE_BYTES = 64 << 10


class Tap:
    def __init__(self, outputs: tuple[int, int] = (1, 2)) -> None:
        """The command's stdout and stderr go on to these descriptors."""
        self.findings, self.tail, self.last_heard = Findings(), b"", time.monotonic()
        self.write_error: OSError | None = None  # Why some output was lost.
        self._deadline = float("inf")
        is_one = os.path.samestat(*map(os.fstat, outputs))  # One stream keeps their order.
        names = (
            {"output": outputs[0]}
            if is_one
            else dict(zip(("stderr", "stdout"), outputs[::-1], strict=True))
        )
        self._streams: dict[int, tuple[int, Scanner]] = {}
        writers = []
        for name, target in names.items():
            reader, writer = _like(target)
            self._streams[reader] = target, Scanner(self.findings, name)
            writers.append(writer)
        self.stderr, self.stdout = writers[0], writers[-1]
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        """Call this once the command has its ends."""
        for writer in {self.stdout, self.stderr}:
            os.close(writer)
        self._thread.start()

    def finish(self) -> None:
        self._deadline = time.monotonic() + _LINGER_SECONDS
        if self._thread.ident:
            self._thread.join()
            for reader, (target, _) in list(self._streams.items()):
                _keep_copying(reader, target)
                self._close(reader)

    def _copy(self) -> None:
        while self._streams and time.monotonic() < self._deadline:
            for reader in select.select(list(self._streams), [], [], 0.2)[0]:
                self._pass_on(reader)

    def _pass_on(self, reader: int) -> None:
        target, scanner = self._streams[reader]
        try:
            data, started = os.read(reader, _PIECE_BYTES), time.monotonic()
        except OSError:  # A terminal's end of file.
            data = b""
        try:
            _write(target, data)
        except OSError as error:  # The command's next write fails too.
            self.write_error, data = self.write_error or error, b""
        if not data:
            self._close(reader)
            return
        self.last_heard = time.monotonic()
        self._deadline += self.last_heard - started  # A slow reader of ours must lose nothing.
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        scanner.feed(data)
        _copy_size(target, reader)

    def _close(self, reader: int) -> None:
        self._streams.pop(reader)[1].finish()
        os.close(reader)


def _write(target: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        select.select([], [target], [])
        with contextlib.suppress(BlockingIOError):
            unwritten = unwritten[os.write(target, unwritten) :]


def _keep_copying(reader: int, target: int) -> None:
    """What the command left running, such as a save, must be able to print after we have gone."""
    with contextlib.suppress(OSError):
        subprocess.Popen(
            ["cat"],
            stdin=reader,
            stdout=target,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )


def _like(target: int) -> tuple[int, int]:
    """A program colours and buffers its output by whether that is a terminal."""
    if not os.isatty(target):
        return os.pipe()
    reader, writer = pty.openpty()
    tty.setraw(writer)
    _copy_size(target, reader)
    return reader, writer


def _copy_size(terminal: int, other: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(other, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
