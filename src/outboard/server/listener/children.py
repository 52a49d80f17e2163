"""What the listener knows of a session's process, from what that reports and prints."""

import re
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from outboard.server.listener.accept import Log
from outboard.server.session import control
from outboard.wire.handshake import Hello

MAX_LINE_BYTES = 2000
MAX_REMEMBERED_LINES = 256
# As PyTorch's logs start. Its C++ side writes no zero before the month.
_TIME_STAMP = re.compile(r"^\[?[A-Z]\d{3,4} [\d:.]+ ")


@dataclass
class Lines:
    """Splits what a session writes to a socket."""

    source: socket.socket
    is_open: bool = True
    _unfinished: bytes = b""

    def read(self) -> list[str]:
        try:
            data = self.source.recv(1 << 18)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.is_open = bool(data)
        *lines, rest = (self._unfinished + (data or b"\n")).split(b"\n")
        self._unfinished = rest[:MAX_LINE_BYTES]
        return [line[:MAX_LINE_BYTES].decode(errors="replace") for line in lines if line.strip()]


@dataclass
class Child:
    name: str  # A secret between the client and the server. Logs use the number.
    number: int
    process: int
    reports: Lines
    output: Lines
    hello: Hello
    log: Log
    progress: tuple[int, int] | None  # While it is being restored: the bytes done, and their total.
    is_parking: bool = False
    is_discarded: bool = False  # Its client has ended it.
    attempt: int = 0
    ending: str = ""
    _assertion: str = ""  # A device-side assert's text is only printed.
    _printed: set[str] = field(default_factory=set)

    def log_event(self, event: str) -> None:
        self.log(f"session {self.number} {event}", False)

    def read(self, on_closed: Callable[[socket.socket], object]) -> None:
        for lines, take in ((self.output, self._log_output), (self.reports, self._take_report)):
            if lines.is_open:
                for line in lines.read():
                    take(line)
                if not lines.is_open:
                    on_closed(lines.source)

    def _take_report(self, line: str) -> None:
        if line.startswith(control.ENDED):
            self.ending = line.removeprefix(control.ENDED)
        elif line.startswith(control.PROGRESS):
            done, total = line.removeprefix(control.PROGRESS).split()
            self.progress = int(done), int(total)
        else:
            self.is_parking |= line.startswith(control.PARKING)
            if line == control.RESTORED:
                self.progress = None
            self.log_event(line)

    def _log_output(self, line: str) -> None:
        """A kernel prints its warning at each call, and its assertion from each thread."""
        is_assertion = "Assertion" in line
        if is_assertion:
            self._assertion = self._assertion or line
        gist = "Assertion" if is_assertion else _TIME_STAMP.sub("", line)
        if gist not in self._printed and control.EXPECTED_WARNING not in line:
            if len(self._printed) >= MAX_REMEMBERED_LINES:
                self._printed.clear()
            self._printed.add(gist)
            self.log(f"session {self.number} printed: {line}", True)

    def describe_ending(self, exit_code: int) -> str:
        ending = self.ending
        if not ending and exit_code == -signal.SIGKILL:
            ending = "its process was killed, perhaps because the host ran out of memory"
        elif not ending:
            how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
            ending = f"its process crashed ({how})"
        return f"{ending.rstrip('.')}. {self._assertion}".strip()
