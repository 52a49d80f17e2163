"""What a client asks of the broker, and what it gets. On the socket, each is one JSON value."""

import enum
from typing import Annotated, Literal, TypeAlias

import msgspec

from outboard.gpus.records import Holder

VERSION = 1
MAX_REQUEST_BYTES = 16 << 10
MAX_REPLY_BYTES = 16 << 20
Text: TypeAlias = Annotated[str, msgspec.Meta(max_length=200)]
Id: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Length: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class _Request(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class Acquire(_Request, frozen=True):
    request_id: Text  # Asking again with the same one is safe.
    count: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    kind: Literal["command", "workspace", "remote"] = "command"
    label: Text = ""
    wait: bool = False
    seconds: Length | None = None
    preferred: tuple[Text, ...] = ()


class Bind(_Request, frozen=True):
    """From now on, the lease lasts as long as this process."""

    lease: Id
    pid: Id
    container: Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{64})?\Z")] = ""


class Release(_Request, frozen=True):
    lease: Id


class Renew(_Request, frozen=True):
    lease: Id
    seconds: Length | None = None


class Drain(_Request, frozen=True):
    gpu: Text | None  # An index or a UUID. None is all.
    reason: Text | None  # None resumes.
    deadline_seconds: Length | None = None


class Look(_Request, frozen=True):
    lease: Id | None = None
    is_fresh: bool = False  # Otherwise the GPUs' figures may be a second old.


Request: TypeAlias = Acquire | Bind | Release | Renew | Drain | Look


class Envelope(msgspec.Struct, frozen=True):
    version: int
    request: msgspec.Raw


class Reason(enum.StrEnum):
    """Why a lease is warned or stopped. The values are stored, and public as JSON."""

    EXPIRED = "expired"
    MAINTENANCE = "maintenance"
    IDLE = "idle"
    RELEASED = "released"
    FINISHED = "finished"


class LeaseView(msgspec.Struct, frozen=True):
    id: int
    user: str
    is_mine: bool
    kind: str
    label: str
    state: str
    count: int
    gpus: list[str]
    since: float  # Seconds since 1970: of the grant, or else of the request.
    seconds_left: float | None
    idle_seconds: float | None
    note: str  # Why it waits, is warned, stops or ended.
    place: int | None = None  # In the queue, from 1.
    reason: Reason | None = None


class GpuView(msgspec.Struct, frozen=True):
    index: int
    uuid: str | None
    name: str | None
    state: str  # free, leased, foreign, drained, mig or faulty
    reason: str
    lease: int | None
    utilization: int | None
    total_bytes: int | None
    free_bytes: int | None
    holders: list[Holder]


class Snapshot(msgspec.Struct, frozen=True):
    gpus: list[GpuView]
    leases: list[LeaseView]
    queue: list[LeaseView]
    alerts: list[str]
    quota: int | None = None  # The caller's.
    lease: LeaseView | None = None  # The one that the request was about.


class Reply(msgspec.Struct, frozen=True):
    snapshot: Snapshot | None = None
    refusal: str = ""
