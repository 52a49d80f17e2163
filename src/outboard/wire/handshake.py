"""The device's first message each way: a Hello, answered by a Welcome, a Refusal or a Later.

Each follows its sender's proof of the token: see proof.py.
"""

from typing import Literal, TypeVar

import msgspec
from packaging.version import InvalidVersion, Version

from outboard.errors import ProtocolError
from outboard.wire.groups import GroupName, Rank
from outboard.wire.plans import Count, DeviceIndex
from outboard.wire.proof import with_length

MAX_ANSWER_BYTES = 2 << 20
_MAX_VERSION_CHARS = 200
TEST_MODE = "CPU test mode: operations run on the server's CPU, not on a GPU."

T = TypeVar("T")


class Resume(msgspec.Struct, frozen=True, tag=True):
    """Go on with a session. If the server no longer has it, nothing is made in its place."""

    session: str
    attempt: int  # Rises, so that an attempt which was held up cannot oust a later one.
    last_frame: Count  # The last that the client received whole.
    is_wanted: bool = False  # Whether a call waits for it. Only then is a parked one restored.


class End(msgspec.Struct, frozen=True, tag=True):
    """End a session at once, whatever it is busy with. The answer is a Refusal that says so."""

    session: str


class RankDied(msgspec.Struct, frozen=True, tag=True):
    """Tell a group's sessions, which may be too busy waiting to read it. A Refusal answers."""

    group: GroupName
    rank: Rank


class Hello(msgspec.Struct, frozen=True, tag=True):
    torch_version: str
    allow_version_mismatch: bool = False
    request: Resume | End | RankDied | None = None  # None asks for a new session.
    gpus: tuple[DeviceIndex, ...] = ()  # The server's GPUs to use, in order. Empty means all.
    program: str = ""  # These two are for `outboard deploy --status`.
    origin: str = ""


class Gpu(msgspec.Struct, frozen=True):
    name: str
    total_bytes: int
    properties: dict[str, int | str]  # The rest of torch.cuda.get_device_properties.


class DeviceFacts(msgspec.Struct, frozen=True):
    """What a client must know to send what PyTorch would run on the server's own device."""

    type: str  # "cuda" or "cpu"
    gpus: tuple[Gpu, ...]  # rgpu:0, rgpu:1 and so on.
    generator_state_bytes: int
    # Operations whose results are not as predicted here, and for which inputs: "always", "half"
    # if one is a 16-bit float, "permuted" if one is not contiguous.
    mispredicted: dict[str, tuple[str, ...]] = {}
    # Composite operations that have a kernel of their own here, and so are sent whole.
    fused: tuple[str, ...] = ()
    cuda_version: str = "0.0"
    cudnn_version: int | None = None
    imported: tuple[str, ...] = ()  # The operations that `--import` added.
    # Operations that refuse a first tensor of these dtypes here, although a CPU takes it.
    lacking: dict[str, tuple[str, ...]] = {}
    allows_kernels: bool = False  # Whether it runs the source of a client's Triton kernels.
    has_triton: bool = False


class Welcome(msgspec.Struct, frozen=True, tag=True):
    torch_version: str
    device: DeviceFacts
    session: str
    # The most memory that the session may hold on a device, until an ACK knows better.
    budget_bytes: int
    # The hints of the upload cache's entries, joined: see caching.py. None if there is no cache.
    cached: bytes | None = None
    parked_because: str = ""  # For a session that this process has restored.


class Refusal(msgspec.Struct, frozen=True, tag=True):
    cause: str
    next_step: str
    has_crashed: bool = False  # The session that was asked for died of its own work.
    has_device_failed: bool = False  # The crash was a CUDA error, such as a device-side assert.


class Later(msgspec.Struct, frozen=True, tag=True):
    """Ask again: the session still exists, or a new one can yet be had.

    | State | Meaning |
    |---|---|
    | parked | It stays so until it is wanted. |
    | coming | It is in a queue, or being parked or restored. The time counts against no limit. |
    | delayed | Something is in the way that may pass, such as a full GPU. |
    | blocked | Something is in the way that the user must put right. |
    """

    state: Literal["parked", "coming", "delayed", "blocked"]
    cause: str = ""
    done_bytes: Count = 0  # Of restoring.
    total_bytes: Count = 0


def encode(message: Hello | Welcome | Refusal | Later) -> bytes:
    return with_length(msgspec.msgpack.encode(message))


def decode_hello(data: bytes) -> Hello:
    return _decode(data, msgspec.msgpack.Decoder(Hello))


def decode_answer(data: bytes) -> Welcome | Refusal | Later:
    answer: Welcome | Refusal | Later = _decode(
        data, msgspec.msgpack.Decoder(Welcome | Refusal | Later)
    )
    return answer


def _decode(data: bytes, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolError("Its handshake is malformed.") from error


def release_of(torch_version: str) -> str:
    """Return major.minor, within which PyTorch keeps its operations' schemas, or "" for junk."""
    try:
        version = Version(torch_version[:_MAX_VERSION_CHARS])
    except InvalidVersion:
        return ""
    return f"{version.major}.{version.minor}"


def check_release(hello: Hello, torch_version: str) -> Refusal | None:
    """Say why a server with this torch turns the client away, if it does."""
    release = release_of(torch_version)
    if release_of(hello.torch_version) != release and not hello.allow_version_mismatch:
        return Refusal(
            f"The server has torch {torch_version}, and this program {hello.torch_version[:64]}.",
            f"Install torch {release} here (pip install 'torch=={release}.*'), "
            "or set RGPU_ALLOW_VERSION_MISMATCH=1 to try anyway.",
        )
    return None
