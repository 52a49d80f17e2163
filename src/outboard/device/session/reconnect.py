"""Reconnect a session when its link breaks, from a background thread.

Only the server's word ends a session here. Until then it may still exist, so the thread keeps
trying, and it is each call that has a limit.
"""

import contextlib
import itertools
import os
import socket
import threading
import time

import msgspec

from outboard.device.core import Link, notify
from outboard.errors import Refused, ServerUnreachable, SessionUnreachable
from outboard.remote.dial import DIAL_SECONDS, DeviceFailed, SessionCrashed, dial
from outboard.wire import handshake
from outboard.wire.address import Address

CLOSE_SECONDS = 1.0
_PAUSES_SECONDS = (0.02, 0.1, 0.25, 0.5)  # Between attempts. The last one repeats.
_IDLE_PAUSE_SECONDS = 5  # Once the link has long been down, and no call waits for it.
_TICK_SECONDS = 0.02
_LONGEST_TICK_SECONDS = 1  # The rest of a longer one was spent asleep or suspended.
_LEAST_ATTEMPTS = 2  # A refusal says what became of the session. The first may meet it ending.


class Reconnector:
    _link: Link

    def __init__(
        self,
        address: Address,
        token: str,
        hello: handshake.Hello,
        session: str,
        reconnect_seconds: float,
    ) -> None:
        self.address, self._token = address, token
        self.has_crashed = self.has_device_failed = False
        self._hello, self._session, self._reconnect_seconds = hello, session, reconnect_seconds
        self._attempts = itertools.count(1)
        self._break: str | None = None  # How the link broke, while it is down.
        self._failures, self._is_wanted = 0, False
        self.has_timed_out = False  # Whether a call has raised for this break.

    def watch(self, link: Link, alarm: int) -> None:
        self._link = link
        threading.Thread(
            target=self._run, args=(alarm,), name="rgpu-reconnect", daemon=True
        ).start()

    def end(self, reason: str) -> None:
        """End the session on both sides, within seconds, even if the server is busy or gone."""
        if not self._link.close(reason, CLOSE_SECONDS):
            with contextlib.suppress(Refused, ServerUnreachable):
                self._dial(handshake.End(self._session), CLOSE_SECONDS)

    def await_link(self) -> None:
        """Return once the link is up or has ended. A signal handler may call it, so no locks."""
        waited, last, failures = 0.0, time.monotonic(), self._failures
        while (how := self._break) is not None:
            # An attempt that was under way when this call began does not count for it.
            if waited >= self._reconnect_seconds and self._failures - failures > _LEAST_ATTEMPTS:
                self.has_timed_out = True
                raise SessionUnreachable(
                    f"The link to {self.address} broke ({how}), and the server could not be "
                    f"reached again in {self._reconnect_seconds:g} s (RGPU_RECONNECT_SECONDS).",
                    "\nThe session may still exist, with its tensors: the next use of the device "
                    "tries again. As after Ctrl-C, this call may yet take effect. rgpu.reset() "
                    "gives the session up.",
                )
            self._is_wanted = True
            time.sleep(_TICK_SECONDS)
            now = time.monotonic()
            waited, last = waited + min(now - last, _LONGEST_TICK_SECONDS), now

    def _dial(self, request: handshake.Resume | handshake.End, seconds: float) -> socket.socket:
        hello = msgspec.structs.replace(self._hello, request=request)
        return dial(self.address, self._token, hello, seconds)[0]

    def _run(self, alarm: int) -> None:
        try:
            while os.read(alarm, 1):
                try:
                    self._reconnect()
                finally:
                    self._break = None
            os.close(alarm)
        except Exception as error:  # Or the program would wait for ever.
            self._link.close(f"reconnecting to {self.address} failed with {error!r}", 0)

    def _reconnect(self) -> None:
        how, last_frame = self._link.last_break()
        broke, broke_at = f"The link to {self.address} broke ({how}).", time.monotonic()
        self._break = how
        seconds = min(max(self._reconnect_seconds / 4, CLOSE_SECONDS), DIAL_SECONDS)
        for failures in itertools.count():
            if self._link.has_ended():
                return
            request = handshake.Resume(self._session, next(self._attempts), last_frame)
            try:
                connection = self._dial(request, seconds)
            except Refused as refusal:
                self.has_crashed = isinstance(refusal, SessionCrashed)
                self.has_device_failed = isinstance(refusal, DeviceFailed)
                self._link.close(f"the server at {self.address} cannot resume it. {refusal}", 0)
                return
            except ServerUnreachable:
                self._failures += 1
                if failures == 1:  # The first may only have met a session that was ending.
                    notify(f"{broke} Reconnecting.")
                self._pause(failures, time.monotonic() - broke_at > self._reconnect_seconds)
                continue
            if failures < 2:
                notify(f"{broke} Reconnected, and nothing was lost.")
            elif self.has_timed_out:
                notify(f"The link to {self.address} is back, and the session with it.")
            self.has_timed_out = False
            self._link.attach(connection.detach())
            return

    def _pause(self, failures: int, is_long: bool) -> None:
        self._is_wanted = False
        time.sleep(_PAUSES_SECONDS[min(failures, len(_PAUSES_SECONDS) - 1)])
        until = time.monotonic() + _IDLE_PAUSE_SECONDS * is_long
        while time.monotonic() < until and not (self._is_wanted or self._link.has_ended()):
            time.sleep(_PAUSES_SECONDS[1])
