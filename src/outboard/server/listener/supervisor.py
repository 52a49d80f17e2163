"""The device's listener: start and restore sessions, and remember how each ended.

It imports torch, so that a forked session starts at once.
"""

import collections
import contextlib
import json
import os
import secrets
import selectors
import signal
import socket
import time
from pathlib import Path

import torch

from outboard import parked, settings
from outboard.server import folders
from outboard.server.groups.meeting import Meeting
from outboard.server.listener import restoring
from outboard.server.listener.accept import Listener, Log
from outboard.server.listener.children import Child, Lines
from outboard.server.memory import upload_cache
from outboard.server.options import Options
from outboard.server.session import control
from outboard.server.session.process import run_session
from outboard.units import duration_text, size_text
from outboard.wire import handshake, proof
from outboard.wire.handshake import End, Hello, Later, RankDied, Refusal, Resume

MAX_REMEMBERED_ENDINGS = 1024
STOP_SECONDS = 8.0  # For a session to end, or to say that it is being parked.
RETRY_SECONDS = 3.0  # Between two attempts to restore one.
_EXPIRY_SECONDS = 3600  # Between two sweeps of the upload caches and the parked sessions.


class Supervisor(Listener):
    def __init__(
        self, server: socket.socket, token: str, options: Options, max_sessions: int, log: Log
    ) -> None:
        super().__init__(server, proof.DEVICE, token, log)
        self._options, self._max_sessions = options, max_sessions
        self._expire_at = 0.0
        self._children: dict[str, Child] = {}
        self._endings: collections.OrderedDict[str, Refusal] = collections.OrderedDict()
        self._setbacks: dict[str, tuple[float, str]] = {}  # When restoring last failed, and why.
        self._last_number = 0

    def answer(self, connection: socket.socket, peer: str, hello: bytes) -> None:
        decoded = handshake.decode_hello(hello)
        answer: Refusal | Later | None
        if isinstance(decoded.request, End):
            answer = self._end(decoded.request.session)
        elif isinstance(decoded.request, RankDied):
            place = Meeting(decoded.request.group)
            is_noted = place.note_gone(decoded.request.rank, 0, "its program has ended")
            answer = Refusal("Its group has been told.", "") if is_noted else Later("delayed")
        elif decoded.request:
            answer = self._resume(decoded.request, decoded, connection, peer)
        else:
            answer = handshake.check_release(decoded, str(torch.__version__)) or self._start(
                secrets.token_hex(16), decoded, decoded.gpus, connection, peer
            )
        if answer:
            if isinstance(answer, Refusal) and not isinstance(decoded.request, End | RankDied):
                self.log(f"refused {peer}: {answer.cause}", False)
            connection.send(handshake.encode(answer))

    def _entry(self, name: str) -> parked.Entry:
        return parked.Entry(folders.parked_sessions(), parked.key_of(self._token, name))

    def _start(
        self,
        name: str,
        hello: Hello,
        gpus: tuple[int, ...],
        connection: socket.socket | None,
        peer: str,
    ) -> Refusal | None:
        """With no connection, restore the session."""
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
        try:
            with contextlib.ExitStack() as theirs:
                reports, their_reports = socket.socketpair()
                theirs.enter_context(their_reports)
                output, their_output = socket.socketpair()
                theirs.enter_context(their_output)

                def run_in_child() -> None:
                    for descriptor in (1, 2):
                        os.dup2(their_output.fileno(), descriptor)
                    options = self._options.choosing(gpus)
                    run_session(name, hello, connection, their_reports, self._entry(name), options)

                process = self.fork(connection, run_in_child, (reports, output))
        except OSError as error:
            cause = f"It cannot start a process: {error.strerror}."
            return Refusal(cause, "Try again when its machine is less busy.")
        self._last_number += 1
        lines, progress = (Lines(reports), Lines(output)), None if connection else (0, 0)
        child = Child(name, self._last_number, process, *lines, hello, self.log, progress)
        self._children[name] = child
        for source in (reports, output):
            source.setblocking(False)
            self.selector.register(source, selectors.EVENT_READ, lambda: self._read_from(child))
        child.log_event(
            f"{'opened' if connection else 'restoring'} for {peer}, in process {process}"
        )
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

    def _end(self, name: str) -> Refusal:
        self.reap()
        if child := self._children.get(name):
            child.is_discarded = True
            os.kill(child.process, signal.SIGKILL)
        self._entry(name).delete()
        self._setbacks.pop(name, None)
        return Refusal("The session has been ended.", "")

    def _resume(
        self, request: Resume, hello: Hello, connection: socket.socket, peer: str
    ) -> Refusal | Later | None:
        self.reap()
        child = self._children.get(request.session)
        if child is None:
            return self._restore(request, hello, peer)
        self._read_from(child)
        if child.progress:
            _, setback = self._setbacks.get(child.name, (0, ""))
            is_stuck = setback and not child.progress[0]
            return Later("delayed", setback) if is_stuck else Later("coming", "", *child.progress)
        if child.is_parking:
            return Later("coming")
        self._setbacks.pop(child.name, None)
        if request.attempt > child.attempt and not (child.ending or child.is_discarded):
            child.attempt = request.attempt
            # If the session is just ending, the client finds this connection closed and asks again.
            with contextlib.suppress(OSError):
                control.pass_connection(child.reports.source, connection, request.last_frame)
                child.log_event(f"resumed for {peer}")
        return None

    def _restore(self, request: Resume, hello: Hello, peer: str) -> Refusal | Later:
        name, entry = request.session, self._entry(request.session)
        if entry.is_busy:  # In another server's process.
            return Later("coming")
        if entry.exists() and (loss := entry.why_lost()):
            entry.delete()
            self._remember(name, Refusal(loss, ""))
        if (record := entry.read()) is None:
            return self._endings.get(name, Refusal(parked.UNKNOWN, ""))
        if not request.is_wanted:
            return Later("parked")
        if obstacle := restoring.obstacle(record, hello, self._options):
            return Later("blocked", obstacle)
        failed_at, setback = self._setbacks.get(name, (-RETRY_SECONDS, ""))
        is_due, gpus = (
            time.monotonic() - failed_at >= RETRY_SECONDS,
            restoring.gpus_for(record, hello),
        )
        if is_due and (refusal := self._start(name, hello, gpus, None, peer)):
            setback = f"The server cannot restore it yet. {refusal.cause}"
        return Later("delayed", setback) if setback else Later("coming")

    def reap(self) -> None:
        for child in list(self._children.values()):
            process, status = os.waitpid(child.process, os.WNOHANG)
            if process:
                self._record_exit(child, status)
        if time.time() >= self._expire_at:
            upload_cache.expire(folders.every_upload_cache())
            ends = (entry.expires_at() for entry in parked.sweep(folders.parked_sessions()))
            soonest = min([time.time() + _EXPIRY_SECONDS, *ends])
            self._expire_at = max(soonest, time.time() + 1)
        self.reap_at = min(self.reap_at, self._expire_at)

    def stop_sessions(self) -> None:
        """Let each session park itself or tell its client, and kill those that are too slow."""
        for child in self._children.values():
            child.ending = child.ending or "the server was stopped"
            with contextlib.suppress(OSError):
                child.reports.source.shutdown(socket.SHUT_WR)
        began, interrupts, has_told = time.monotonic(), self.interrupts, False
        while self._children:
            time.sleep(0.01)
            self._count_living()
            waited = time.monotonic() - began
            for child in self._children.values():
                limit = STOP_SECONDS + child.is_parking * parked.PARKING_SECONDS
                if waited > limit or self.interrupts > interrupts:
                    os.kill(child.process, signal.SIGKILL)
                elif child.is_parking and waited > 1 and not has_told:
                    self.log("waiting for sessions to be parked; Ctrl-C gives them up", False)
                    has_told = True
            self.reap()

    def _count_living(self) -> int:
        """A client can see its session end, and ask for another, before the process is reaped."""
        for child in self._children.values():
            self._read_from(child)
        return sum(not (child.ending or child.is_discarded) for child in self._children.values())

    def _read_from(self, child: Child) -> None:
        child.read(self.selector.unregister)

    def _record_exit(self, child: Child, status: int) -> None:
        del self._children[child.name]
        self._read_from(child)
        for lines in (child.output, child.reports):
            if lines.is_open:
                lines.is_open = False
                self.selector.unregister(lines.source)
            lines.source.close()
        code, entry = os.waitstatus_to_exitcode(status), self._entry(child.name)
        if child.is_discarded:
            child.ending = "the client left"
            entry.delete()
        ending = child.describe_ending(code)
        if child.is_parking or child.progress:
            self._expire_at = 0  # It may have left a draft, or be the next to expire.
        if not entry.data.exists():
            child.log_event(f"ended: {ending}")
            has_crashed = code not in (0, -signal.SIGKILL, control.ON_DISK)
            cause = f"The session has ended: {ending}"
            self._remember(
                child.name, Refusal(cause, "", has_crashed, code == control.DEVICE_FAILED)
            )
        elif child.progress:
            child.log_event(f"stays parked: {ending}")
            setback = f"The server could not restore it: {ending}"
            self._setbacks[child.name] = time.monotonic(), setback
        else:
            length = duration_text(self._options.keep_seconds)
            child.log_event(f"parked for {length}, in {size_text(entry.size_bytes())}")
            if settings.LEASED_SERVER.read() and not self._children:
                self.stop()  # This gives the lease back.

    def _remember(self, name: str, ending: Refusal) -> None:
        self._setbacks.pop(name, None)
        self._endings[name] = ending
        if len(self._endings) > MAX_REMEMBERED_ENDINGS:
            self._endings.popitem(last=False)
