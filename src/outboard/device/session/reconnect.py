"""Reconnect a session when its link breaks, from a background thread, or else end the session."""

import contextlib
import itertools
import os
import socket
import threading
import time

import msgspec

from outboard.device.core import Link, notify
from outboard.errors import Refused, ServerUnreachable
from outboard.remote.dial import DIAL_SECONDS, DeviceFailed, SessionCrashed, dial
from outboard.wire import handshake
from outboard.wire.address import Address

CLOSE_SECONDS = 1.0
_PAUSES_SECONDS = (0.02, 0.1, 0.25, 0.5)  # Between attempts. The last one repeats.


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

    def _dial(self, request: handshake.Resume | handshake.End, seconds: float) -> socket.socket:
        hello = msgspec.structs.replace(self._hello, request=request)
        return dial(self.address, self._token, hello, seconds)[0]

    def _run(self, alarm: int) -> None:
        try:
            while os.read(alarm, 1):
                self._reconnect()
            os.close(alarm)
        except Exception as error:  # Or the program would wait for ever.
            self._link.close(f"reconnecting to {self.address} failed with {error!r}", 0)

    def _reconnect(self) -> None:
        how, last_frame = self._link.last_break()
        broke = f"The link to {self.address} broke ({how})."
        deadline = time.monotonic() + self._reconnect_seconds
        # There is always an attempt, because its refusal says what became of the session.
        for failures in itertools.count():
            if self._link.has_ended():
                return
            request = handshake.Resume(self._session, next(self._attempts), last_frame)
            seconds = min(max(deadline - time.monotonic(), CLOSE_SECONDS), DIAL_SECONDS)
            try:
                connection = self._dial(request, seconds)
            except Refused as refusal:
                self.has_crashed = isinstance(refusal, SessionCrashed)
                self.has_device_failed = isinstance(refusal, DeviceFailed)
                self._link.close(f"the server at {self.address} cannot resume it. {refusal}", 0)
                return
            except ServerUnreachable:
                if time.monotonic() >= deadline and failures:
                    break
                if failures == 1:  # The first may only have met a session that was ending.
                    notify(f"{broke} Reconnecting for up to {self._reconnect_seconds:g} s.")
                time.sleep(_PAUSES_SECONDS[min(failures, len(_PAUSES_SECONDS) - 1)])
                continue
            if failures < 2:
                notify(f"{broke} Reconnected, and nothing was lost.")
            self._link.attach(connection.detach())
            return
        self._link.close(
            f"the link to {self.address} broke ({how}), and the server could not be reached "
            f"again in {self._reconnect_seconds:g} s (RGPU_RECONNECT_SECONDS)",
            0,
        )
