"""Two threads that go on while a session's main one is in a kernel, and how a session ends.

A session outlives its connection by the grace period. It is never parked or ended for silence
alone, because a client that is paused in a debugger is silent too.
"""

import os
import select
import signal
import socket
import threading
import time
from typing import NoReturn

from outboard import parked
from outboard.server.options import Options
from outboard.server.session import control
from outboard.server.session.channel import Channel
from outboard.server.session.parking import Parking
from outboard.server.session.snapshot import NotParked
from outboard.wire.frames import HEARTBEAT_MILLISECONDS, Kind

LAST_FRAME_SECONDS = 45  # To finish the work in hand after a signal. A lease is killed after 60 s.
_WATCH_SECONDS = 0.25
_FIRST_GRACE_SECONDS = 20  # For the client of a session that has just been restored.
_BLOCKED_LOOKS = 4


class Watchers:
    def __init__(
        self, channel: Channel, listener: socket.socket, parking: Parking, options: Options
    ) -> None:
        self._channel, self._listener, self._parking = channel, listener, parking
        self._grace_seconds, self._may_park = options.grace_seconds, options.keep_seconds > 0
        self._beat_now, self._is_writing = threading.Event(), False
        self._last_frame: tuple[Kind, str, int] | None = None  # With the exit code.
        self._ending = threading.Lock()
        self.reason = ""  # Why the session is being parked.
        # A handler would wait for the main thread, so a watching thread takes signals from a pipe.
        self._signals, writer = os.pipe()
        os.set_blocking(writer, False)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(writer)
        self._watched = select.poll()
        self._watched.register(listener, select.POLLIN)
        self._watched.register(self._signals, select.POLLIN)

    def is_told_to_stop(self) -> bool:
        """For the time before `start`, in which the listener passes no connection."""
        return bool(self._watched.poll(0))

    def start(self, has_client: bool) -> None:
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        threading.Thread(target=self._watch, args=(has_client,), daemon=True).start()

    def note_writing(self) -> None:
        self._is_writing = True

    def close(self, kind: Kind, reason: str, exit_code: int = 0) -> NoReturn:
        """Tell the listener, and the client if it can be reached within a second."""
        self._ending.acquire()
        control.report(self._listener, control.ENDED + reason)
        self._last_frame = kind, reason, exit_code
        self._beat_now.set()
        time.sleep(1)
        os._exit(exit_code)

    def give_up(self, problem: str) -> NoReturn:
        self._parking.give_up(problem)
        self.close(Kind.CLOSE, f"{self.reason}, and it could not be parked: {problem}")

    def _send_heartbeats(self) -> None:
        """This thread may block on a dead connection, so it does nothing else."""
        while not self._last_frame:
            self._channel.send_heartbeat()
            self._beat_now.wait(HEARTBEAT_MILLISECONDS / 1000)
            self._beat_now.clear()
        kind, reason, exit_code = self._last_frame
        self._channel.send(kind, reason.encode(errors="replace"))
        self._channel.flush()
        os._exit(exit_code)

    def _watch(self, has_client: bool) -> None:
        self.reason, is_urgent = self._await_reason(has_client)
        if not self._may_park:
            self.close(Kind.CLOSE, self.reason)
        control.report(self._listener, control.PARKING + self.reason)
        try:
            self._parking.announce(self.reason)
        except NotParked as problem:
            self.give_up(str(problem))
        self._channel.stop_reading()
        self.give_up(f"there was too little time: {self._await_delay(is_urgent)}")

    def _await_reason(self, was_connected: bool) -> tuple[str, bool]:
        """Return why the session must leave this process, and whether someone waits for that."""
        grace = self._grace_seconds
        limit = grace if was_connected else max(grace, _FIRST_GRACE_SECONDS)
        while True:
            ready = dict(self._watched.poll(1000 * _WATCH_SECONDS))
            if self._signals in ready:
                self._take_signals()
                return "its process on the server was told to stop", True
            if ready:
                if (taken := control.take_connection(self._listener)) is None:
                    return "the server was stopped", True
                self._channel.attach(*taken)
                self._beat_now.set()
                limit = grace
            broken_at = self._channel.broken_at
            if broken_at and was_connected:
                control.report(self._listener, f"disconnected; kept for {grace:g} s")
            if broken_at and time.monotonic() - broken_at >= limit:
                away = f"its client was away for more than the grace period of {grace:g} s"
                return f"{away} (RGPU_SESSION_GRACE)", False
            was_connected = broken_at is None

    def _take_signals(self) -> None:
        if signal.SIGUSR1 in os.read(self._signals, 256):  # From `outboard deploy --end-session`.
            self._parking.discard()
            self.close(Kind.CLOSE, "its process on the server was told to stop")

    def _await_delay(self, is_urgent: bool) -> str:
        """The main thread parks the session, and ends the process. Return if it takes too long."""
        began, blocked_looks = time.monotonic(), 0
        urged_at = began if is_urgent else None
        while time.monotonic() - began < parked.PARKING_SECONDS:
            ready = dict(self._watched.poll(1000 * _WATCH_SECONDS))
            if self._signals in ready:
                self._take_signals()
            elif ready and (taken := control.take_connection(self._listener)):
                taken[0].close()  # Its client asks again.
                continue
            elif ready:
                self._watched.unregister(self._listener)
            if ready:
                urged_at = urged_at or time.monotonic()
            blocked_looks = blocked_looks + 1 if self._channel.is_sending else 0
            if blocked_looks >= _BLOCKED_LOOKS:  # The client is asleep, and takes nothing.
                self._channel.cut()
            is_overdue = urged_at and time.monotonic() - urged_at > LAST_FRAME_SECONDS
            if is_overdue and not self._is_writing:
                return f"an operation was still running after {LAST_FRAME_SECONDS} s"
        return f"it was not written after {parked.PARKING_SECONDS} s"
