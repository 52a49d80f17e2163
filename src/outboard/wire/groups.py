"""Process groups. Each rank's session joins a real one on the server."""

from typing import Annotated, TypeAlias

import msgspec

from outboard.wire.commands import Command
from outboard.wire.plans import Count

MAX_RANKS = 256
GroupName: TypeAlias = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]  # Its ranks' secret.
Rank: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


class JoinGroup(Command, frozen=True, tag=43):
    """The ranks meet at the first collective, so that this never holds a session up."""

    is_vital = True
    number: Count
    name: GroupName
    rank: Rank
    world_ranks: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=MAX_RANKS)]
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class LeaveGroup(Command, frozen=True, tag=44):
    number: Count


GroupCommand: TypeAlias = JoinGroup | LeaveGroup
