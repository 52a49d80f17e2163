"""Keep a login to a host: when its link breaks, log in again and go on."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from outboard.errors import HostUnreachable
from outboard.remote.login import Login
from outboard.remote.ssh_errors import HostKeyChanged, LoginRefused
from outboard.remote.target import Say, Target

T = TypeVar("T")

PAUSES_SECONDS = (0, 0.5, 1, 2, 4)  # Before each attempt to log in again. The last one repeats.
MAX_REFUSED_LOGINS = 3  # More could get this machine banned from the host.


class Link:
    def __init__(self, target: Target, say: Say, may_install: bool = False) -> None:
        """The first login is tried once: its failure is more likely a mistake than a break."""
        self.target, self._say = target, say
        self.login = Login(target, say, may_install)
        try:
            self.login.check_host_key()
        except HostKeyChanged:
            self.close()
            raise

    def persist(self, job: Callable[[Login], T], seconds: float = math.inf, note: str = "") -> T:
        """Do a job that is safe to begin again. Give up once the link has been down that long."""
        while True:
            try:
                return job(self.login)
            except HostUnreachable as error:
                self._say(f"The link to {self.target.host} is down. Trying again. {note}".strip())
                self._log_in_again(error, time.monotonic() + seconds)
                self._say(f"The link to {self.target.host} is open again.")

    def _log_in_again(self, error: HostUnreachable, deadline: float) -> None:
        failures = refusals = 0
        while refusals < MAX_REFUSED_LOGINS and time.monotonic() < deadline:
            self.login.close()
            time.sleep(PAUSES_SECONDS[min(failures, len(PAUSES_SECONDS) - 1)])
            try:
                self.login = Login(self.target, self._say)
                self.login.check_host_key()
                return
            except HostKeyChanged:
                raise
            except HostUnreachable as newer:
                error, failures = newer, failures + 1
                refusals += isinstance(newer, LoginRefused)
        raise error

    def close(self) -> None:
        self.login.close()
