"""The system's ssh, with the user's own configuration but for what would stop a command."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass

from outboard.errors import HostUnreachable
from outboard.remote.target import Target

CONNECT_SECONDS = 12
_QUIET_LEVELS = ("QUIET", "SILENT", "FATAL")  # These hide a refusal, and a changed host key.
# An option that this ssh does not know is an error, so these are given only if it shows them.
_FOR_A_COMMAND = {"sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}


@dataclass(frozen=True)
class Ssh:
    target: Target
    settings: dict[str, str]  # As `ssh -G` shows them.

    @classmethod
    def of(cls, target: Target) -> "Ssh":
        if not shutil.which("ssh"):
            raise HostUnreachable("There is no ssh on this machine.", "Install OpenSSH's client.")
        shown = _run(["ssh", "-G", *_arguments(target, ["RemoteCommand=none"], [])]).stdout
        rows = (os.fsdecode(line).partition(" ") for line in shown.splitlines())
        return cls(target, {name: value for name, _, value in rows})

    @property
    def control_path(self) -> str | None:
        return self.settings.get("controlpath")

    @property
    def keeps_masters(self) -> bool:
        """Whether a login by hand would stay open, so that the next needs no second factor."""
        is_master = self.settings.get("controlmaster") in ("auto", "autoask", "true")
        is_kept = self.settings.get("controlpersist", "no") != "no"
        folder = os.path.dirname(self.control_path or "")
        return is_master and is_kept and os.path.isdir(folder)

    def command(self, *first_options: str) -> list[str]:
        ours = [*first_options, "RemoteCommand=none", "ExitOnForwardFailure=no"]
        ours += [f"{key}={value}" for key, value in _FOR_A_COMMAND.items() if key in self.settings]
        ours += ["LogLevel=ERROR"] if self.settings.get("loglevel") in _QUIET_LEVELS else []
        # Behind a jump host, this limit would count the time that someone takes over its prompt.
        is_direct = not self.settings.keys() & {"proxyjump", "proxycommand"}
        seconds = math.ceil(self.target.timeout_or(CONNECT_SECONDS))
        has_limit = self.settings.get("connecttimeout", "none") != "none"
        defaults = [f"ConnectTimeout={seconds}"] if is_direct and not has_limit else []
        return ["ssh", *_arguments(self.target, ours, defaults)]


def _arguments(target: Target, ours: list[str], defaults: list[str]) -> list[str]:
    """ssh keeps the first value of each option: ours that must hold, the user's, our defaults."""
    options = (*ours, *target.ssh_options, *defaults)
    words = ["-T", *(word for option in options for word in ("-o", option))]
    words += ["-F", target.ssh_config] if target.ssh_config else []
    words += ["-p", str(target.ssh_port)] if target.ssh_port else []
    words += ["-i", target.identity] if target.identity else []
    return [*words, "--", target.host]


def through_master(
    control_path: str, *words: str, command: str | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Use a connection that is open, and never make another."""
    alone = ["-F", os.devnull, "-S", control_path.replace("%", "%%"), "-o", "ProxyCommand=false"]
    return _run(["ssh", *alone, *words, "host", *filter(None, [command])])


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
