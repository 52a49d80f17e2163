"""The administrator's file: who may have how much, and for how long."""

import contextlib
import grp
import os
import pwd
import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from outboard import stored
from outboard.errors import BadSetting
from outboard.units import parse_duration

FORMAT = stored.Format(
    tomllib.loads, 1 << 20, "It needs at least `version = 1`. docs/shared-host.md lists its keys."
)


class Seconds(float):
    """Written with a unit, as in "30m"."""


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_gpus: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_lease: Seconds | None = None


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    socket: str = "/run/outboard/host.sock"
    database: str = "/var/lib/outboard/leases.db"
    admins: tuple[str, ...] = ()  # Beside root, and the daemon's own account.
    max_gpus: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_lease: Seconds | None = Seconds(24 * 3600)
    idle_limit: Seconds = Seconds(30 * 60)
    warning: Seconds = Seconds(10 * 60)
    reclaim_idle: Literal["when-wanted", "always", "never"] = "when-wanted"
    users: dict[str, Limits] = {}
    groups: dict[str, Limits] = {}
    over_memory: Literal["warn", "end"] = "warn"
    notify: tuple[str, ...] | str = ()

    def __post_init__(self) -> None:
        if isinstance(self.notify, str):
            shlex.split(self.notify)

    def unknown_names(self) -> list[str]:
        """A misspelt name would silently get the defaults."""
        lookups = ((pwd.getpwnam, "user", (*self.users, *self.admins)),)
        found = []
        for look_up, kind, names in (*lookups, (grp.getgrnam, "group", tuple(self.groups))):
            for name in names:
                try:
                    look_up(name)
                except (KeyError, ValueError):
                    if kind == "group" or not name.isdecimal():
                        found.append(f"The policy names the {kind} {name!r}, who does not exist.")
        return found

    def limits_of(self, uid: int) -> Limits:
        """A user's own entry wins, then the most generous of their groups'."""
        own = self.users.get(user_name(uid), Limits())
        shared = (
            [self.groups[name] for name in _groups_of(uid) if name in self.groups]
            if self.groups
            else []
        )
        gpus = [each.max_gpus for each in shared if each.max_gpus is not None]
        times = [each.max_lease for each in shared if each.max_lease]
        return Limits(
            max(gpus, default=self.max_gpus) if own.max_gpus is None else own.max_gpus,
            own.max_lease or max(times, default=self.max_lease),
        )

    def is_admin(self, uid: int) -> bool:
        return uid in (0, os.geteuid()) or user_name(uid) in self.admins


ALONE = Policy(FORMAT.version, max_lease=None)  # With nobody to be fair to, a lease has no end.


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def _groups_of(uid: int) -> list[str]:
    names = []
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(uid)
        for number in os.getgrouplist(account.pw_name, account.pw_gid):
            with contextlib.suppress(KeyError):
                names.append(grp.getgrgid(number).gr_name)
    return names


def _seconds(_: type, value: object) -> Seconds:
    try:
        return Seconds(parse_duration(str(value)))
    except BadSetting as error:
        raise ValueError(str(error)) from None


def load(path: Path) -> Policy:
    return FORMAT.read(path, lambda fields: msgspec.convert(fields, Policy, dec_hook=_seconds))


def socket_of(path: Path) -> str:
    """A client may be of another release than the daemon, so it reads no other key."""
    return FORMAT.read(
        path, lambda fields: msgspec.convert(fields.get("socket", ALONE.socket), str)
    )
