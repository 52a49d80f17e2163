"""Reconnect a session when its link breaks, from a background thread.

Only the server's word ends a session here. Until then it may still exist, so the thread keeps
trying, and it is each call that has a limit. A parked session is asked for only while a call waits.
"""

import contextlib
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable

import msgspec

from outboard.device.core import Link, notify
from outboard.device.session.progress import RestoringBar
from outboard.errors import Refused, ServerUnreachable, SessionUnreachable, printable
from outboard.remote import dial
from outboard.wire import handshake
from outboard.wire.address import Address
from outboard.wire.handshake import Later

CLOSE_SECONDS = 1.0
_PAUSES_SECONDS = (0.02, 0.1, 0.25, 0.5)  # Between attempts. The last one repeats.
_IDLE_PAUSE_SECONDS = 5  # Once the link has long been down, and no call waits for it.
_TICK_SECONDS = 0.02
_LONGEST_TICK_SECONDS = 1  # The rest of a longer one was spent asleep or suspended.
_LEAST_ATTEMPTS = 2  # A refusal says what became of the session. The first may meet it ending.
_PARKED = "parked"  # As the core names that break.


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
        self.on_restored: Callable[[handshake.Welcome], None] = lambda welcome: None
        self._hello, self._session, self._reconnect_seconds = hello, session, reconnect_seconds
        self._attempts = itertools.count(1)
        self._break: str | None = None  # How the link broke, while it is down.
        self._failures = 0
        self._answer: Later | None = None  # To the last attempt.
        self._waiting: list[None] = []  # One for each call that waits.
        self._wakes = queue.SimpleQueue[None]()
        self.is_parked = False
        self.has_timed_out = False  # Whether a call has raised for this break.

    def watch(self, link: Link, alarm: int) -> None:
        self._link = link
        threading.Thread(
            target=self._run, args=(alarm,), name="rgpu-reconnect", daemon=True
        ).start()

    def end(self, reason: str) -> None:
        """End the session on both sides, within seconds, even if the server is busy or gone."""
        has_let_go = self._link.close(reason, CLOSE_SECONDS)
        self._wakes.put(None)
        if not has_let_go:
            dial.end_session(self.address, self._token, self._session, CLOSE_SECONDS)

    def tell(self, news: handshake.RankDied) -> bool:
        """Return whether the server has taken it."""
        try:
            dial.dial(self.address, self._token, msgspec.structs.replace(self._hello, request=news))
        except (Refused, ServerUnreachable) as answer:
            return isinstance(answer, Refused)
        return True

    def await_link(self) -> None:
        """Return once the link is up or has ended. A signal handler may call it, so no locks."""
        waited, last, failures = 0.0, time.monotonic(), self._failures
        self._waiting.append(None)
        try:
            self._wakes.put(None)
            while self._break is not None:
                state = self._answer and self._answer.state
                if state == "coming":
                    failures = self._failures
                # An attempt that was under way when this call began does not count for it.
                elif self._failures - failures > _LEAST_ATTEMPTS and (
                    state == "blocked" or waited >= self._reconnect_seconds
                ):
                    self.has_timed_out = True
                    raise self._unreachable()
                time.sleep(_TICK_SECONDS)
                now = time.monotonic()
                waited += (state != "coming") * min(now - last, _LONGEST_TICK_SECONDS)
                last = now
        finally:
            self._waiting.pop()

    def _unreachable(self) -> SessionUnreachable:
        answer = self._answer or Later("delayed")
        within = f"in {self._reconnect_seconds:g} s (RGPU_RECONNECT_SECONDS)"
        if answer.state == "blocked":
            cause = f"The server at {self.address} cannot restore this program's parked session."
        elif self.is_parked:
            cause = f"The session is parked, and no server at {self.address} restored it {within}."
        else:
            cause = (
                f"The link to {self.address} broke ({self._break}), and the server could not be "
                f"reached again {within}."
            )
        return SessionUnreachable(
            f"{cause} {answer.cause}".strip(),
            "\nThe session may still exist, with its tensors: the next use of the device tries "
            "again. As after Ctrl-C, this call may yet take effect. rgpu.reset() gives the session "
            "up.",
        )

    def _run(self, alarm: int) -> None:
        try:
            while os.read(alarm, 1):
                try:
                    with contextlib.closing(RestoringBar()) as bar:
                        self._reconnect(bar)
                finally:
                    self._break = self._answer = None
            os.close(alarm)
        except Exception as error:  # Or the program would wait for ever.
            self._link.close(f"reconnecting to {self.address} failed with {error!r}", 0)

    def _reconnect(self, bar: RestoringBar) -> None:
        how, last_frame = self._link.last_break()
        broke, broke_at = f"The link to {self.address} broke ({how}).", time.monotonic()
        self.is_parked = is_resting = how == _PARKED
        self._break, failures = how, 0
        seconds = min(max(self._reconnect_seconds / 4, CLOSE_SECONDS), dial.DIAL_SECONDS)
        for tries in itertools.count():
            if is_resting:
                self._await_a_call(None)
            if self._link.has_ended():
                return
            is_wanted = bool(self._waiting)
            request = handshake.Resume(self._session, next(self._attempts), last_frame, is_wanted)
            hello = msgspec.structs.replace(self._hello, request=request)
            try:
                connection, welcome = dial.dial(self.address, self._token, hello, seconds)
                break
            except dial.NotYet as not_yet:
                self._answer = not_yet.later
            except ServerUnreachable:
                self._answer = None
            except Refused as refusal:
                if not (
                    self.is_parked and isinstance(refusal, dial.WrongToken | dial.OtherRelease)
                ):
                    self._give_up(refusal)
                    return
                self._answer = Later("blocked", str(refusal))
            state = self._answer and self._answer.state
            self.is_parked |= state in ("parked", "coming", "blocked")
            is_resting = self.is_parked and state != "coming"
            bar.show(self._answer if self._waiting else None)
            if state not in ("parked", "coming"):
                self._failures, failures = self._failures + 1, failures + 1
                if failures == 2 and not self.is_parked:  # The first may have met it ending.
                    notify(f"{broke} Reconnecting.")
            time.sleep(_PAUSES_SECONDS[min(failures or (tries > 9), len(_PAUSES_SECONDS) - 1)])
            if not self.is_parked and time.monotonic() - broke_at > self._reconnect_seconds:
                self._await_a_call(_IDLE_PAUSE_SECONDS)
        bar.close()
        self._greet(welcome, broke, failures)
        self.is_parked = self.has_timed_out = False
        self._link.attach(connection.detach())

    def _await_a_call(self, seconds: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            while not (self._waiting or self._link.has_ended()):
                self._wakes.get(timeout=seconds)

    def _give_up(self, refusal: Refused) -> None:
        self.has_crashed = isinstance(refusal, dial.SessionCrashed)
        self.has_device_failed = isinstance(refusal, dial.DeviceFailed)
        self._link.close(f"the server at {self.address} cannot resume it. {refusal}", 0)

    def _greet(self, welcome: handshake.Welcome, broke: str, failures: int) -> None:
        if self.is_parked and welcome.parked_because:
            self.on_restored(welcome)
            notify(
                printable(
                    f"Restored the session on {welcome.device.gpus[0].name}. It was parked because "
                    f"{welcome.parked_because}."
                )
            )
        elif failures < 2:
            notify(f"{broke} Reconnected, and nothing was lost.")
        elif self.has_timed_out:
            notify(f"The link to {self.address} is back, and the session with it.")
