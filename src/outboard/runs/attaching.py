"""Follow a run's output, and give it this command's input and signals, across broken links.

Both directions are counted in bytes, so after a break nothing is lost and nothing comes twice.
"""

import contextlib
import os
import queue
import secrets
import select
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from outboard.errors import ProtocolError
from outboard.process.threads import start_thread
from outboard.remote.agent.channel import write_all
from outboard.remote.agent.runs.records import FRAME, QUEUED
from outboard.remote.login import Login
from outboard.remote.target import Say
from outboard.runs import terminal

KEPT_BYTES = 4 << 20  # Of each stream's start, and of its end, for the verdict.
MAX_FRAME_BYTES = 1 << 20
_WINDOW_BYTES, _PIECE_BYTES = 1 << 20, 64 << 10  # Input that the program has yet to take.
_STOPS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Left(BaseException):
    """The user has left, and the run goes on."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class Follower:
    """Prints a run's output."""

    def __init__(self, name: str, waits: bool) -> None:
        self.name, self.waits = name, waits
        self.starts = {1: bytearray(), 2: bytearray()}
        self.ends = {1: bytearray(), 2: bytearray()}
        self._offset, self._unread, self._client = 0, bytearray(), secrets.token_hex(8)
        self._is_queued = False  # Between two looks at a job that waits, the link is not down.

    def __call__(self, login: Login) -> dict[str, Any]:
        """Return the run's view at the end."""
        asked = {"offset": self._offset, "client": self._client, "waits": self.waits}
        login.notify("follow", self.name, asked)
        self._is_queued = False
        with self._connected(login):
            for message in login.answers():
                if message.kind == "output":
                    self._confirm(message.value)
                    self._take(message.data)
            self._is_queued = message.value["state"] == QUEUED
        return dict(message.value)

    @contextlib.contextmanager
    def _connected(self, login: Login) -> Iterator[None]:
        yield

    def _confirm(self, taken_bytes: int) -> None:
        pass

    def _take(self, data: bytes) -> None:
        self._offset += len(data)
        self._unread += data
        while len(self._unread) >= FRAME.size:
            stream, size_bytes = FRAME.unpack_from(self._unread)
            if stream not in self.starts or size_bytes > MAX_FRAME_BYTES:
                raise ProtocolError(f"The host's copy of the output of {self.name} is damaged.")
            if len(self._unread) < (end := FRAME.size + size_bytes):
                return
            piece = bytes(self._unread[FRAME.size : end])
            del self._unread[:end]
            kept = self.starts if len(self.starts[stream]) < KEPT_BYTES else self.ends
            kept[stream] += piece
            del self.ends[stream][:-KEPT_BYTES]
            try:
                write_all(stream, piece)
            except OSError as error:
                self._lose(stream, error)

    def _lose(self, stream: int, error: OSError) -> None:
        raise Left(128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1)


class Attachment(Follower):
    """Also stands in for the program, on this machine."""

    def __init__(self, name: str, streams: list[str], say: Say, is_owner: bool) -> None:
        """Only the command that started a run breaks its pipe, when its own reader leaves."""
        super().__init__(name, waits=True)
        self._say, self._is_owner, self._has_input = say, is_owner, streams[0] != "none"
        self._keyboard = terminal.Keyboard(streams[0] == "terminal")
        self._login: Login | None = None
        self._controls: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._input, self._taken_bytes, self._has_input_ended = bytearray(), 0, False
        self._lost: set[int] = set()
        self.was_stopped = False
        self.write_error: OSError | None = None

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        handlers: dict[signal.Signals, Any] = dict.fromkeys(
            (*_STOPS, signal.SIGUSR1, signal.SIGUSR2), self._pass_on
        ) | {
            signal.SIGHUP: self._leave,
            signal.SIGWINCH: lambda *_: self._controls.put(("resize", terminal.size())),
            signal.SIGTSTP: self._suspend,
            signal.SIGCONT: lambda *_: self._keyboard.take() if self._login else None,
        }
        before = {number: signal.getsignal(number) for number in handlers}
        for number, handler in handlers.items():
            if number != signal.SIGHUP or before[number] != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, handler)
        start_thread(self._send_controls)
        if self._has_input:
            start_thread(self._send_input)
        try:
            yield
        finally:
            for number, usual in before.items():
                signal.signal(number, usual)

    def _pass_on(self, number: int, _: object) -> None:
        if (
            self._login is None and number in _STOPS and not self._is_queued
        ):  # Nothing can reach the program.
            raise Left(128 + number)
        self.was_stopped |= number in _STOPS
        self._controls.put(("signal", signal.Signals(number).name))

    def _leave(self, number: int, _: object) -> None:
        raise Left(128 + number)

    def _suspend(self, *_: object) -> None:
        self._keyboard.give_back()
        self._say(f"{self.name} goes on running on the host.")
        os.kill(os.getpid(), signal.SIGSTOP)

    @contextlib.contextmanager
    def _connected(self, login: Login) -> Iterator[None]:
        """Between logins the terminal is ssh's, which may ask for a password."""
        with self._keyboard.taken():
            with self._changed:
                self._login = login
                self._changed.notify_all()
            self._controls.put(("resize", terminal.size()))
            for stream in self._lost:
                self._controls.put(("close", stream))
            try:
                yield
            finally:
                self._login = None

    def _send_controls(self) -> None:
        while True:
            control = self._controls.get()
            with self._changed:
                login = self._changed.wait_for(lambda: self._login)
            assert login
            login.notify("control", *control)

    def _confirm(self, taken_bytes: int) -> None:
        with self._changed:
            if taken_bytes > self._taken_bytes:
                del self._input[: taken_bytes - self._taken_bytes]
                self._taken_bytes = taken_bytes
                self._changed.notify_all()

    def _send_input(self) -> None:
        last, sent_bytes, has_sent_end = None, 0, False
        while True:
            with self._changed:
                login = self._changed.wait_for(lambda: self._login)
                if login is not last:
                    last, sent_bytes, has_sent_end = login, 0, False
                sent_bytes = max(sent_bytes, self._taken_bytes)
                start = sent_bytes - self._taken_bytes
                piece = bytes(self._input[start : start + _PIECE_BYTES])
                if not piece and (has_sent_end or len(self._input) >= _WINDOW_BYTES):
                    self._changed.wait()
                    continue
            assert login
            if piece or self._has_input_ended:
                login.notify("control", "input", sent_bytes, data=piece)
                sent_bytes, has_sent_end = sent_bytes + len(piece), not piece
            else:
                self._read_input()

    def _read_input(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            if not select.select([0], [], [], 0.2)[0] or self._login is None:
                return
            if os.isatty(0) and not terminal.is_in_front():
                return time.sleep(0.2)
            data = os.read(0, _PIECE_BYTES)
        with self._changed:
            self._input += data
            self._has_input_ended = not data

    def _lose(self, stream: int, error: OSError) -> None:
        if not self._is_owner or os.isatty(stream) or not isinstance(error, BrokenPipeError):
            self._say(f"The output cannot be written here: {error.strerror}.")
            super()._lose(stream, error)
        if stream not in self._lost:
            self._lost.add(stream)
            self._controls.put(("close", stream))
        self.write_error = error
