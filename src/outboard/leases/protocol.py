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


class _Request(
    msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True, omit_defaults=True
):
    """With defaults left out, an earlier release's daemon refuses only what it cannot do."""


class Acquire(_Request, frozen=True):
    request_id: Text  # Asking again with the same one is safe.
    count: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    kind: Literal["command", "workspace", "remote"] = "command"
    label: Text = ""
    wait: bool = False
    seconds: Length | None = None
    preferred: tuple[Text, ...] = ()
    memory_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 50)] | None = None  # Of each GPU.
    mig: Text = ""  # The profile of one instance.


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


class Usage(_Request, frozen=True):
    seconds: Length


Request: TypeAlias = Acquire | Bind | Release | Renew | Drain | Look | Usage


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
    MEMORY = "memory"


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
    gpu_memory_bytes: int | None = None  # Its limit, on each GPU that it shares.
    mig: str | None = None
    share: float | None = None  # What it counts for in a quota.


class GpuView(msgspec.Struct, frozen=True):
    index: int
    uuid: str | None
    name: str | None
    state: str  # free, leased, shared, foreign, drained, mig or faulty
    reason: str
    lease: int | None  # The one that holds all of it.
    utilization: int | None
    total_bytes: int | None
    free_bytes: int | None
    holders: list[Holder]
    leases: list[int] = []  # All that are on it.
    fault: str | None = None  # A cause's id.
    temperature_celsius: int | None = None
    power_watts: float | None = None


class UserUsage(msgspec.Struct, frozen=True):
    user: str
    leases: int
    held_gpu_hours: float
    used_gpu_hours: float | None  # Time, weighted by how busy it kept its GPUs.
    unrecorded_gpu_hours: float  # Of those held, with no reading of their use.
    waited_hours: float | None


class Snapshot(msgspec.Struct, frozen=True):
    gpus: list[GpuView]
    leases: list[LeaseView]
    queue: list[LeaseView]
    alerts: list[str]
    quota: int | None = None  # The caller's.
    lease: LeaseView | None = None  # The one that the request was about.
    usage: list[UserUsage] = []


class Reply(msgspec.Struct, frozen=True):
    snapshot: Snapshot | None = None
    refusal: str = ""
