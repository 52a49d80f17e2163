"""A login with the agent running at its far end. It carries requests, files and the tunnel.

The user's text reaches the host only on ssh's stdin, and never in a command that a shell reads.
"""

import queue
from collections.abc import Iterator
from typing import Any

from outboard.errors import CannotDeploy, HostUnreachable
from outboard.remote import bootstrap
from outboard.remote.agent.channel import encode
from outboard.remote.connection import LOGIN_SECONDS, Connection, StaleMaster
from outboard.remote.messages import Message
from outboard.remote.ssh import Ssh
from outboard.remote.target import Say, Target
from outboard.wire.address import Address, SocketPath

_INSTALL_SECONDS = 1800


class Login:
    def __init__(self, target: Target, say: Say, may_install: bool = False) -> None:
        """With `may_install`, a host that has no Python that is new enough gets one."""
        self.target, self._say, ssh = target, say, Ssh.of(target)
        self._is_asking = False
        try:
            self._open(Connection(ssh, say), may_install)
        except StaleMaster as error:
            say(f"{error} Logging in afresh.")
            self._open(Connection(ssh, say, may_share=False), may_install)

    def _open(self, connection: Connection, may_install: bool) -> None:
        self._connection = connection
        try:
            connection.await_shell()
            self._start_python(may_install)
            connection.write(bootstrap.agent())
            self._take(self._next_in(self.target.timeout_or(LOGIN_SECONDS)))
            connection.expects_beats = True
        except BaseException:
            self.close()
            raise
        finally:
            connection.errors.pass_on_warnings()

    def _next_in(self, seconds: float) -> Message:
        try:
            return self._connection.next_message(max(seconds, 10))
        except queue.Empty:
            raise HostUnreachable(
                f"{self.target.host} gave no answer in {seconds:g} s.",
                "Check that `python3 -V` ends there, or give a longer --timeout.",
            ) from None

    def _start_python(self, may_install: bool) -> None:
        self._connection.write(bootstrap.find_python(self.target.remote_python))
        answer, host = self._next_in(self.target.timeout_or(LOGIN_SECONDS)).value, self.target.host
        if answer == ["python"]:
            return
        _, system, machine = [*answer, "", "", ""][:3]
        if system != "Linux":
            raise CannotDeploy(f"The host runs {system}.", "Outboard deploys only to Linux.")
        if not may_install:
            raise CannotDeploy(
                f"{host} has no Python that is new enough, so nothing is deployed there.",
                f"`outboard deploy {host}` gets one. --remote-python names one that is elsewhere.",
            )
        self.check_host_key()
        self._say(
            f"{host} has no Python that is new enough. Getting one with uv, for outboard alone."
        )
        uv, versions = bootstrap.uv_for(machine), [bootstrap.own_python_version()]
        script = bootstrap.install_python(
            uv, list(dict.fromkeys([*versions, *bootstrap.NEW_ENOUGH]))
        )
        self._connection.decoder.stray.clear()
        self._connection.write(bootstrap.report_exit(script) + uv)
        if self._next_in(_INSTALL_SECONDS).value != ["0"]:
            said = " ".join(self._connection.decoder.stray)
            raise CannotDeploy(
                f"uv could not get a Python on {host}: {said}", bootstrap.GET_A_PYTHON
            )
        self._start_python(may_install=False)

    def ask(self, name: str, *arguments: Any, data: bytes | None = None) -> Any:
        """Call a function of the agent's. `data` becomes its last argument."""
        return next(m.value for m in self.stream(name, *arguments, data=data) if m.kind == "done")

    def stream(self, name: str, *arguments: Any, data: bytes | None = None) -> Iterator[Message]:
        """Yield each piece that the function sends, and then its result, whose kind is `done`."""
        self._is_asking = True
        self.notify(name, *arguments, data=data)
        return self.answers()

    def is_idle(self) -> bool:
        """Whether every request has had its answer, and the link is up."""
        return not self._is_asking and not self._connection.has_message()

    def answers(self) -> Iterator[Message]:
        while True:
            if message := self._take(self._connection.next_message()):
                yield message
                if message.kind == "done":
                    return

    def notify(self, name: str, *arguments: Any, data: bytes | None = None) -> None:
        """Call a function that gives no answer. Any thread may."""
        self._connection.write(encode(name, arguments, data))

    def check(self) -> None:
        """Raise if an earlier `notify` has failed, or the link has broken."""
        while self._connection.has_message():
            self._take(self._connection.next_message())

    def _take(self, message: Message) -> Message | None:
        self._is_asking &= message.kind not in ("done", "problem")
        if message.kind == "problem":
            raise CannotDeploy(*map(str, message.value))
        if message.kind != "say":
            return message
        self._say(str(message.value))
        return None

    def check_host_key(self) -> None:
        """ssh would refuse a forward now, but does not check one that is added after the login."""
        self._connection.errors.check_host_key()

    def forward(self, near: SocketPath, far: Address) -> None:
        self._connection.forward(near, far)

    def cancel_forwards(self) -> None:
        self._connection.cancel_forwards()

    def close(self) -> None:
        self._connection.close()
