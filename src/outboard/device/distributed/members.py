"""This process's place in each group, and a watch on the ranks that share its machine."""

import contextlib
import functools
import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import psutil

from outboard.device import session
from outboard.device.core import core
from outboard.errors import ON_HOST, Unsupported
from outboard.wire import groups, handshake

_LOOK_SECONDS = 0.5
_numbers = itertools.count()


@dataclass(eq=False)
class Member:
    command: groups.JoinGroup
    neighbours: dict[int, psutil.Process | None]  # By rank. None is one that has ended already.
    is_like_nccl: bool
    joined_in: "weakref.ref[session.Session] | None" = None
    has_left: bool = False
    # A receive is sent on only when it is waited for, or the session could wait for itself.
    receives: list[Any] = field(default_factory=list)

    @property
    def has_joined(self) -> bool:
        return self.joined_in is not None and self.joined_in() is session.if_open() is not None

    def number(self) -> int:
        """Join at the first collective. A group with only CPU tensors needs no server."""
        if not self.has_joined:
            self._join(session.current())
        return self.command.number

    def _join(self, opened: session.Session) -> None:
        size = len(self.command.world_ranks)
        if size > 1 and self.joined_in:
            raise Unsupported(
                "This process group belongs to a session that has ended.",
                "Destroy it on every rank, and make another.",
            )
        if not self.command.name or size > groups.MAX_RANKS:
            raise Unsupported(
                f"A collective on the device needs outboard in each of at most {groups.MAX_RANKS} "
                "ranks.",
                ON_HOST,
            )
        session.send(self.command)
        self.joined_in, opened.has_peers = weakref.ref(opened), opened.has_peers or size > 1
        if self.neighbours:
            watch = functools.partial(self._watch, opened.server.reconnector)
            threading.Thread(target=watch, name="rgpu-ranks", daemon=True).start()

    def _watch(self, reconnector: Any) -> None:
        """The server would take a rank that was killed for one whose link is cut, and wait."""
        while self.neighbours and self.has_joined and not self.has_left:
            time.sleep(_LOOK_SECONDS)
            for rank, process in list(self.neighbours.items()):
                news = handshake.RankDied(self.command.name, rank)
                if _has_ended(process) and reconnector.tell(news):
                    del self.neighbours[rank]


_members: dict[str, Member] = {}  # By the name that PyTorch gives the group.


def _has_ended(process: psutil.Process | None) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return not (process and process.is_running()) or process.status() == psutil.STATUS_ZOMBIE
    return True


def _machine() -> str:
    """Within which process ids mean the same."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def introduce(cards: Any, rank: int) -> None:
    """Call this before the group is made, after which every rank has."""
    cards.set(str(rank), f"{secrets.token_hex(16)} {os.getpid()} {_machine()}")


def add(
    group: Any, cards: Any, world_ranks: tuple[int, ...], seconds: float, is_like_nccl: bool
) -> None:
    name, neighbours = "", dict[int, psutil.Process | None]()
    keys = list(map(str, range(len(world_ranks))))
    with contextlib.suppress(RuntimeError):  # The rank that has the store may be done already.
        found = [cards.get(key).decode().split(" ", 2) for key in keys] if cards.check(keys) else []
        for rank, (secret, process, machine) in enumerate(found):
            name = name or secret
            if machine == _machine() and rank != group.rank():
                neighbours[rank] = None
                with contextlib.suppress(psutil.NoSuchProcess):
                    neighbours[rank] = psutil.Process(int(process))
    command = groups.JoinGroup(next(_numbers), name, group.rank(), world_ranks, seconds)
    _members[group.group_name] = Member(command, neighbours, is_like_nccl)


def member_of(group: Any) -> Member:
    if (member := find(group)) is None:
        raise Unsupported(
            "This process group cannot carry the device's tensors.",
            "Make it with nccl, gloo or no backend, after `import rgpu`.",
        )
    return member


def find(group: Any) -> Member | None:
    with contextlib.suppress(RuntimeError):  # One that was made by hand has no name.
        return _members.get(group.group_name)
    return None


def leave(group: Any) -> None:
    """With no group, leave all. It waits for their collectives, as on a GPU."""
    has_left = False
    for name, member in list(_members.items()):
        if group is None or member is find(group):
            del _members[name]
            member.has_left = True
            if member.has_joined and not session.current().server.link.has_ended():
                session.send(groups.LeaveGroup(member.command.number))
                has_left = True
    if has_left:
        core.synchronize()
