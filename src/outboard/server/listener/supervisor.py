"""The device's listener: start sessions, log for them, and remember how each ended.

It imports torch, so that a forked session starts at once.
"""

import collections
import contextlib
import json
import os
import re
import secrets
import selectors
import signal
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from outboard import settings
from outboard.server import folders
from outboard.server.listener.accept import Listener, Log
from outboard.server.memory import upload_cache
from outboard.server.options import Options
from outboard.server.session import control
from outboard.server.session.process import run_session
from outboard.wire import handshake, proof
from outboard.wire.handshake import End, Hello, Refusal, Resume

MAX_REMEMBERED_ENDINGS = 1024
MAX_LINE_BYTES = 2000
MAX_REMEMBERED_LINES = 256
STOP_SECONDS = 2.0
_EXPIRY_SECONDS = 3600  # Between two sweeps of the upload caches.
_TIME_STAMP = re.compile(r"^\[?[A-Z]\d{4} [\d:.]+ ")  # As PyTorch's logs start.


@dataclass
class _Lines:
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
class _Child:
    name: str  # A secret between the client and the server. Logs use the number.
    number: int
    process: int
    reports: _Lines
    output: _Lines
    hello: Hello
    attempt: int = 0
    ending: str = ""
    assertion: str = ""  # A device-side assert's text is only printed.
    printed: set[str] = field(default_factory=set)


class Supervisor(Listener):
    def __init__(
        self, server: socket.socket, token: str, options: Options, max_sessions: int, log: Log
    ) -> None:
        super().__init__(server, proof.DEVICE, token, log)
        self._options, self._max_sessions = options, max_sessions
        self._expire_at = 0.0
        self._children: dict[str, _Child] = {}
        self._endings: collections.OrderedDict[str, Refusal] = collections.OrderedDict()
        self._last_number = 0

    def answer(self, connection: socket.socket, peer: str, hello: bytes) -> None:
        decoded = handshake.decode_hello(hello)
        request, refusal = decoded.request, handshake.check_release(decoded, str(torch.__version__))
        if refusal is None and request is None:
            refusal = self._start(connection, peer, decoded)
        elif refusal is None and request is not None:
            refusal = self._resume_or_end(request, connection, peer)
        if refusal:
            if not isinstance(request, End):
                self.log(f"refused {peer}: {refusal.cause}", False)
            connection.send(handshake.encode(refusal))

    def _start(self, connection: socket.socket, peer: str, hello: Hello) -> Refusal | None:
        gpus = hello.gpus
        if max(gpus, default=0) >= (count := len(self._options.facts.gpus)):
            return Refusal(
                f"The program asks for GPU {max(gpus)}, and the server offers {count}.",
                "Correct --gpus or CUDA_VISIBLE_DEVICES, or start the server with more.",
            )
        if self._count_living() >= self._max_sessions:
            return Refusal(
                f"It has reached its limit of {self._max_sessions} sessions.",
                "Try again when one has ended, or restart it with a higher --max-sessions.",
            )
        name = secrets.token_hex(16)
        try:
            with contextlib.ExitStack() as theirs:
                reports, their_reports = socket.socketpair()
                theirs.enter_context(their_reports)
                output, their_output = socket.socketpair()
                theirs.enter_context(their_output)

                def run_in_child() -> None:
                    for descriptor in (1, 2):
                        os.dup2(their_output.fileno(), descriptor)
                    run_session(name, connection, their_reports, self._options.choosing(gpus))

                process = self.fork(connection, run_in_child, (reports, output))
        except OSError as error:
            cause = f"It cannot start a process: {error.strerror}."
            return Refusal(cause, "Try again when its machine is less busy.")
        self._last_number += 1
        child = _Child(name, self._last_number, process, _Lines(reports), _Lines(output), hello)
        self._children[name] = child
        for source in (reports, output):
            source.setblocking(False)
            self.selector.register(source, selectors.EVENT_READ, lambda: self._read_output(child))
        self._log_event(child, f"opened for {peer}, in process {process}")
        self._note_sessions()
        return None

    def _note_sessions(self) -> None:
        """For `outboard deploy --status`, which reads the file through the agent."""
        if file := settings.SESSIONS_FILE.read():
            sessions = {
                child.process: {"program": child.hello.program, "origin": child.hello.origin}
                for child in self._children.values()
            }
            with contextlib.suppress(OSError):
                Path(file).write_text(json.dumps({"version": 1, "sessions": sessions}))

    def _resume_or_end(
        self, request: Resume | End, connection: socket.socket, peer: str
    ) -> Refusal | None:
        self.reap()
        child = self._children.get(request.session)
        if child is None:
            unknown = "The server has no such session, so it has been restarted since."
            return self._endings.get(request.session, Refusal(unknown, ""))
        if isinstance(request, End):
            child.ending = "the client left"
            os.kill(child.process, signal.SIGKILL)
            return Refusal("The session has been ended.", "")
        if request.attempt > child.attempt and not child.ending:
            child.attempt = request.attempt
            # If the session is just ending, the client finds this connection closed and asks again.
            with contextlib.suppress(OSError):
                control.pass_connection(child.reports.source, connection, request.last_frame)
                self._log_event(child, f"resumed for {peer}")
        return None

    def reap(self) -> None:
        if time.time() >= self._expire_at:
            upload_cache.expire(folders.every_upload_cache())
            self._expire_at = time.time() + _EXPIRY_SECONDS
        for child in list(self._children.values()):
            process, status = os.waitpid(child.process, os.WNOHANG)
            if process:
                self._record_exit(child, status)

    def stop_sessions(self) -> None:
        """Let each session tell its client, and kill those that are too slow."""
        for child in self._children.values():
            child.ending = child.ending or "the server was stopped"
            with contextlib.suppress(OSError):
                child.reports.source.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + STOP_SECONDS
        while self._children and time.monotonic() < deadline:
            time.sleep(0.01)
            self.reap()
        for child in list(self._children.values()):
            os.kill(child.process, signal.SIGKILL)
            self._record_exit(child, os.waitpid(child.process, 0)[1])

    def _count_living(self) -> int:
        """A client can see its session end, and ask for another, before the process is reaped."""
        for child in self._children.values():
            self._read_output(child)
        return sum(not child.ending for child in self._children.values())

    def _log_event(self, child: _Child, event: str) -> None:
        self.log(f"session {child.number} {event}", False)

    def _read_output(self, child: _Child) -> None:
        for lines in (child.output, child.reports):
            if not lines.is_open:
                continue
            for line in lines.read():
                if lines is child.output:
                    self._log_output(child, line)
                elif line.startswith(control.ENDED):
                    child.ending = line.removeprefix(control.ENDED)
                else:
                    self._log_event(child, line)
            if not lines.is_open:
                self.selector.unregister(lines.source)

    def _log_output(self, child: _Child, line: str) -> None:
        """A kernel prints its warning at each call, and its assertion from each thread."""
        is_assertion = "Assertion" in line
        if is_assertion:
            child.assertion = child.assertion or line
        gist = "Assertion" if is_assertion else _TIME_STAMP.sub("", line)
        if gist not in child.printed and control.EXPECTED_WARNING not in line:
            if len(child.printed) >= MAX_REMEMBERED_LINES:
                child.printed.clear()
            child.printed.add(gist)
            self.log(f"session {child.number} printed: {line}", True)

    def _record_exit(self, child: _Child, status: int) -> None:
        del self._children[child.name]
        self._read_output(child)
        for lines in (child.output, child.reports):
            if lines.is_open:
                lines.is_open = False
                self.selector.unregister(lines.source)
            lines.source.close()
        code = os.waitstatus_to_exitcode(status)
        has_crashed = code not in (0, -signal.SIGKILL)
        if not child.ending:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            child.ending = f"its process crashed ({how})"
            if code == -signal.SIGKILL:
                child.ending = "its process was killed, perhaps because the host ran out of memory"
        ending = f"{child.ending.rstrip('.')}. {child.assertion}".strip()
        self._log_event(child, f"ended: {ending}")
        self._endings[child.name] = Refusal(
            f"The session has ended: {ending}", "", has_crashed, code == control.DEVICE_FAILED
        )
        if len(self._endings) > MAX_REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
