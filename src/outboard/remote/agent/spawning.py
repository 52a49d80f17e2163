"""How the agent starts what must outlive its login: with which variables, and under which lease."""

import configparser
import contextlib
import os
import pwd
import shutil
from collections.abc import Sequence
from pathlib import Path

from outboard.remote.agent.base import NODE, ROOT
from outboard.remote.agent.channel import tell

# The rest of Python's variables were meant for another Python, or for work at a prompt.
_KEPT = ("PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONHASHSEED", "PYTHONPYCACHEPREFIX")
_LOGIND_FOLDERS = ("/usr/lib/systemd", "/run/systemd", "/etc/systemd")
_LINGERING = Path("/var/lib/systemd/linger")


logins_umask = 0o077  # For the user's programs, whose files may be meant for a group.


def keep_files_private() -> None:
    global logins_umask
    logins_umask = os.umask(0o077)


def variables_with(paths: Sequence[str] = ()) -> dict[str, str]:
    """Return the login's variables, with only these folders on Python's path."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not name.startswith("PYTHON")
    }
    return kept | {"PYTHONUNBUFFERED": "1"} | ({"PYTHONPATH": ":".join(paths)} if paths else {})


def logins_path() -> list[str]:
    """Return the login's own PYTHONPATH, where a site's modules may have put packages."""
    return [path for path in os.environ.get("PYTHONPATH", "").split(":") if path]


def uses_leases() -> bool:
    config = os.environ.get("OUTBOARD_HOST_CONFIG") or "/etc/outboard/host.toml"
    return os.path.exists(config) or (ROOT.parent / f"leases-{NODE}.db").exists()


def outliving_the_login(command: list[str]) -> list[str]:
    """Where systemd ends a login's processes with it, a lingering user has a scope apart."""
    user = _user()
    if not _is_killed_at_logout(user):
        return command
    if (_LINGERING / user).exists() and shutil.which("systemd-run"):
        return ["systemd-run", "--user", "--scope", "--quiet", "--", *command]
    tell(
        "say",
        "Warning: this host ends your processes when you log out (KillUserProcesses=yes), so a "
        "broken link would end this work. Run `loginctl enable-linger` there, once. Outboard then "
        "starts it under `systemd-run --user`.",
    )
    return command


def _user() -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def _is_killed_at_logout(user: str) -> bool:
    """See logind.conf(5)."""
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    files = [Path(folder, "logind.conf") for folder in _LOGIND_FOLDERS]
    additions = (file for main in files for file in main.parent.glob("logind.conf.d/*.conf"))
    with contextlib.suppress(configparser.Error, ValueError):
        parser.read([*files, *sorted(additions, key=lambda file: file.name)])
        if user in parser.get("Login", "KillExcludeUsers", fallback="root").split():
            return False
        if only := parser.get("Login", "KillOnlyUsers", fallback="").split():
            return user in only
        return parser.getboolean("Login", "KillUserProcesses", fallback=False)
    return False
