"""A private socket that leads to a server on a host, and leads there again when either goes."""

import contextlib
import threading

from outboard import parked, settings
from outboard.errors import CannotDeploy, OutboardError
from outboard.process.threads import start_thread
from outboard.remote import checks
from outboard.remote.deployment import Server, completed, ensure_server, start_again, survey
from outboard.remote.dial import end_session
from outboard.remote.login import Login
from outboard.remote.reconnecting import MAX_REFUSED_LOGINS, PAUSES_SECONDS
from outboard.remote.sockets import SocketFolder
from outboard.remote.ssh_errors import HostKeyChanged, LoginRefused
from outboard.remote.standby import NEW_SESSION, Standby
from outboard.remote.target import Say, Target
from outboard.wire.handshake import DeviceFacts, Refusal

_CLOSING_SECONDS = 3
_REFUSED_PAUSE_SECONDS = 20


class Tunnel:
    def __init__(
        self, target: Target, say: Say, force: bool = False, restart: bool = False
    ) -> None:
        """Deploy if that is needed. A server that is new is checked with a real operation."""
        self._say, self._is_closed = say, threading.Event()
        self._host = target.host
        self._login, self._is_asking = Login(target, say, may_install=True), threading.Lock()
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
        self._login.target = completed(self._login.target, survey(self._login).choices)
        start_thread(self._keep)

    def _keep(self) -> None:
        while not self._is_closed.is_set():
            is_logged_in = False
            with self._is_asking, contextlib.suppress(OutboardError):
                if not self._is_closed.is_set():
                    self._login.ask("watch", self.server.name)
                    is_logged_in = True
            with contextlib.suppress(OSError):  # `close` has taken the socket's folder.
                if not self._is_closed.is_set():
                    self._reopen(is_logged_in)

    def _reopen(self, is_logged_in: bool) -> None:
        """Return once the socket leads to a server again, or the tunnel is closed."""
        if is_logged_in:
            self._login.cancel_forwards()
        else:
            self._login.close()
        standby, failures, refusals = Standby(self._address, self.server.token), 0, 0
        standby.problem = "" if is_logged_in else f"The tunnel to {self._host} is down."
        try:
            self._listen(standby)
            while self._await_attempt(standby, failures, refusals):
                try:
                    if not is_logged_in:
                        self._login.close()
                        self._login = Login(self._login.target, self._say)
                        self._login.check_host_key()
                    with self._is_asking:
                        if self._lead_to_a_server(standby):
                            self._say(f"The tunnel to {self._host} is open again.")
                    return
                except OutboardError as error:
                    if self._is_closed.is_set():
                        return
                    is_logged_in, before = False, refusals
                    refusals += isinstance(error, CannotDeploy | LoginRefused)
                    if isinstance(error, HostKeyChanged):
                        refusals = max(refusals, MAX_REFUSED_LOGINS)
                    is_pausing = before < MAX_REFUSED_LOGINS <= refusals
                    if failures == 0 or is_pausing:
                        when = " at the device's next use" if is_pausing else ""
                        self._say(
                            f"The tunnel to {self._host} is down. Trying again{when}. {error}"
                        )
                    standby.problem = f"The tunnel to {self._host} is down. {error}"
                    self._listen(standby)
                    failures += 1
        finally:
            standby.close()
            if self._is_closed.is_set() and not is_logged_in:
                self._login.close()

    def _listen(self, standby: Standby) -> None:
        if not self.server.is_for_shim:  # Its sessions are not parked.
            standby.listen()

    def _await_attempt(self, standby: Standby, failures: int, refusals: int) -> bool:
        """After a few refusals, try only for a call that waits, or this machine may be banned."""
        if refusals < MAX_REFUSED_LOGINS:
            return not self._is_closed.wait(PAUSES_SECONDS[min(failures, len(PAUSES_SECONDS) - 1)])
        self._login.close()
        self._is_closed.wait(_REFUSED_PAUSE_SECONDS)
        while not (standby.wanted() or self._is_closed.wait(0.5)):
            pass
        return not self._is_closed.is_set()

    def _lead_to_a_server(self, standby: Standby) -> bool:
        """Start one at once if it has died. One that was stopped, or needs a lease, can wait."""
        login, name = self._login, self.server.name
        ours = [each for each in survey(login).servers if each.name == name and each.is_ready]
        if ours and login.ask("hold", name):
            server = ours[0]
        elif not self.server.is_leased and login.ask("has_died", name):
            standby.problem = ""
            server = start_again(login, self._say, is_leased=False)
        elif (started := self._start_at_next_use(standby)) is None:
            return False
        else:
            server = started
        self.server, self._leased = server, server.name if server.is_leased else None
        login.forward(self._address, server.address)
        while not standby.ended.empty():
            end_session(self._address, server.token, standby.ended.get()[0], _CLOSING_SECONDS)
        return True

    def _start_at_next_use(self, standby: Standby) -> Server | None:
        if self._leased:
            self._login.ask("stop", self._leased)
            self._say(f"The lease on {self._host} has ended, and its server with it.")
        self._leased, standby.problem = None, ""
        while self._await_use(standby):
            server = start_again(self._login, self._say, self.server.is_leased)
            if standby.wanted() or not server.is_leased:
                return server
            self._login.ask("stop", server.name)  # The call was interrupted in the queue.
        return None

    def _await_use(self, standby: Standby) -> bool:
        """Return once a program wants what only a server can give, or the tunnel is closed."""
        login, token = self._login, self.server.token
        while not self._is_closed.is_set():
            standby.has_news.clear()
            login.check()
            while not standby.ended.empty():
                name, is_deleted = standby.ended.get()
                login.ask("delete_parked", parked.key_of(token, name))
                is_deleted.set()
            for name in standby.wanted():
                if name != NEW_SESSION:
                    loss = login.ask("why_lost", parked.key_of(token, name))
                else:
                    loss = "" if survey(login).choices else f"It was removed from {self._host}."
                if not loss:
                    return True
                standby.refusals[name] = Refusal(loss, "")
            standby.has_news.wait(0.5)
        return False

    def close(self) -> None:
        self._is_closed.set()
        if self._leased:  # Otherwise it would end only after a grace period.
            self._login.notify("interrupt")
            if self._is_asking.acquire(timeout=_CLOSING_SECONDS):
                with contextlib.suppress(OutboardError):
                    self._login.ask("stop", self._leased)
        self._login.close()
        self._folder.close()
