"""A private socket that leads to a server on a host, and keeps leading there when ssh dies."""

import contextlib
import threading

from outboard import settings
from outboard.errors import CannotDeploy, OutboardError
from outboard.process.threads import start_thread
from outboard.remote import checks
from outboard.remote.deployment import completed, ensure_server, survey
from outboard.remote.login import Login
from outboard.remote.reconnecting import MAX_REFUSED_LOGINS, PAUSES_SECONDS
from outboard.remote.sockets import SocketFolder
from outboard.remote.ssh_errors import HostKeyChanged, LoginRefused
from outboard.remote.target import Say, Target
from outboard.wire.handshake import DeviceFacts

_CLOSING_SECONDS = 3


class Tunnel:
    def __init__(
        self, target: Target, say: Say, force: bool = False, restart: bool = False
    ) -> None:
        """Deploy if that is needed. A server that is new is checked with a real operation."""
        self._say, self._is_closed = say, threading.Event()
        self._login, self._is_watching = Login(target, say, may_install=True), threading.Lock()
        self._leased: str | None = None
        self._folder = SocketFolder()
        self._address = self._folder.socket("server")
        try:
            self._login.check_host_key()
            self.server, is_new = ensure_server(self._login, say, force, restart)
            self._leased = self.server.name if self.server.is_leased else None
            self._login.forward(self._address, self.server.address)
            self.facts: DeviceFacts | None = None
            if is_new and not target.is_for_shim:
                self.check()
            else:
                checks.check_tunnel(self._address, self.server.token)
        except BaseException:
            self.close()
            raise

    @property
    def variables(self) -> dict[str, str]:
        address = settings.SHIM_SERVER if self.server.is_for_shim else settings.OPSERVER
        return {
            address.name: str(self._address),
            settings.TOKEN.name: self.server.token,
        }

    def check(self) -> DeviceFacts:
        try:
            self.facts = self.facts or checks.check_operation(self._address, self.server.token)
        except CannotDeploy as error:
            tail = "\n".join(self._login.ask("logs").splitlines()[-3:])
            where = f"The log is {survey(self._login).log} on the host."
            raise CannotDeploy(f"{error}\n{tail}", f"\n{where}") from error
        return self.facts

    def keep_open(self) -> None:
        # Another deployment may change what the host remembers. This run stays with its server.
        target = completed(self._login.target, survey(self._login).choices)
        start_thread(lambda: self._keep(target))

    def _keep(self, target: Target) -> None:
        while not self._is_closed.is_set():
            with self._is_watching, contextlib.suppress(OutboardError):
                if not self._is_closed.is_set():
                    self._login.ask("watch", self.server.name)
            if self._is_closed.is_set() or not self._reopen(target):
                return

    def _reopen(self, target: Target) -> bool:
        failures = refusals = 0
        while refusals < MAX_REFUSED_LOGINS:
            self._login.close()
            if self._is_closed.wait(PAUSES_SECONDS[min(failures, len(PAUSES_SECONDS) - 1)]):
                return False
            try:
                self._login = Login(target, self._say)
                self._login.check_host_key()
                servers = survey(self._login).servers
                ours = [s for s in servers if s.name == self.server.name and s.is_ready]
                if not (ours and self._login.ask("hold", self.server.name)):
                    if self._leased:
                        self._say(f"The lease on {target.host} has ended, and its server with it.")
                        return False
                    ours = [ensure_server(self._login, self._say)[0]]
                self.server = ours[0]
                self._login.forward(self._address, self.server.address)
                self._say(f"The tunnel to {target.host} is open again.")
                return True
            except HostKeyChanged as error:
                self._say(f"The tunnel to {target.host} is down. Giving up. {error}")
                break
            except OutboardError as error:
                refusals += isinstance(error, CannotDeploy | LoginRefused)
                if failures == 0 or refusals == MAX_REFUSED_LOGINS:
                    trying = "Trying again." if refusals < MAX_REFUSED_LOGINS else "Giving up."
                    self._say(f"The tunnel to {target.host} is down. {trying} {error}")
            failures += 1
        self._login.close()
        return False

    def close(self) -> None:
        self._is_closed.set()
        if self._leased:  # Otherwise it would end only after a grace period.
            self._login.notify("interrupt")
            if self._is_watching.acquire(timeout=_CLOSING_SECONDS):
                with contextlib.suppress(OutboardError):
                    self._login.ask("stop", self._leased)
        self._login.close()
        self._folder.close()
