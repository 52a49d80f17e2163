"""Commands and replies, in MessagePack.

The body of a COMMANDS frame is an array of entries:

    7                       frees the storage in slot 7
    [tag, fields...]        a command from this module
    [plan, operands...]     runs a plan; the slots for its new tensors follow the operands

Every entry but a free has a number: its place in the session, counted from 1. A request is a
command that gets a reply.
"""

import struct
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from outboard.errors import ProtocolError
from outboard.wire.caching import KeepCommand
from outboard.wire.graphs import Graph
from outboard.wire.plans import Count, DeviceIndex, Dtype, Layout, Operation, Output, Record, Resize

FIRST_PLAN = 48  # Smaller numbers are the tags of commands.
MAX_PLANS = 1 << 16
SCRATCH_SLOTS = 1 << 22  # The slots from here on exist only inside a capture.
# The server keeps a copy of what it sends until that is confirmed, so large tensors are read in
# pieces, a few at a time.
MAX_READ_BYTES = 4 << 20
_COMPLEX_EXTENSION = 1
_COMPLEX = struct.Struct("<dd")

Body: TypeAlias = bytes | bytearray | memoryview
PlanNumber: TypeAlias = Annotated[int, msgspec.Meta(ge=FIRST_PLAN, lt=FIRST_PLAN + MAX_PLANS)]

# The switches under `torch.backends` that change results. The server follows the client's.
BACKEND_SWITCHES = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)


class Allocate(Record, frozen=True, tag=0):
    slot: Count
    size_bytes: Count
    device: DeviceIndex = 0


class ResizeStorage(Record, frozen=True, tag=1):
    slot: Count
    size_bytes: Count


class Write(Record, frozen=True, tag=2):
    """Store bytes. `total_bytes` may be more than `data`: UPLOAD frames then bring them."""

    slot: Count
    offset_bytes: Count
    total_bytes: Count
    data: bytes
    device: DeviceIndex = 0


class Read(Record, frozen=True, tag=3):
    """A request for bytes, which come in DOWNLOAD frames before the reply."""

    slot: Count
    offset_bytes: Count
    size_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_READ_BYTES)]


class Define(Record, frozen=True, tag=4):
    plan: PlanNumber
    operation: Operation
    outputs: tuple[Output, ...]


class Forget(Record, frozen=True, tag=5):
    plan: PlanNumber


class Call(Record, frozen=True, tag=6):
    """A request to run an operation with unknown outputs. They are held for an Adopt."""

    plan: Count  # A Forget of it drops the outputs, as when Ctrl-C has cut the call short.
    operation: Operation
    operands: list[Any]
    # The client expects the operation to refuse its arguments, before it writes any of them.
    doubted: bool = False
    # For a capture, in which nothing runs: use zeros for its tensors, and keep no output.
    is_trial: bool = False


class Adopt(Record, frozen=True, tag=7):
    plan: Count
    slots: tuple[Count, ...]


class Seed(Record, frozen=True, tag=8):
    """Seed a generator, and make it if it is new. A device's default one has its index."""

    generator: Count
    seed: int
    device: DeviceIndex = 0


class DropGenerator(Record, frozen=True, tag=9):
    generator: Count


class GetGeneratorState(Record, frozen=True, tag=10):
    generator: Count


class SetGeneratorState(Record, frozen=True, tag=11):
    """A request, answered with the state's initial seed."""

    generator: Count
    state: bytes


class Configure(Record, frozen=True, tag=12):
    default_dtype: Literal["float16", "bfloat16", "float32", "float64"]
    deterministic: Literal[0, 1, 2]  # As in torch.set_deterministic_debug_mode.
    switches: tuple[bool | str, ...]  # One for each of BACKEND_SWITCHES.


class Synchronize(Record, frozen=True, tag=13):
    """A request, answered when every device has finished all earlier work."""


class Memory(Record, frozen=True, tag=14):
    """A request, answered with a MemoryUse after the action."""

    action: Literal["measure", "empty_cache", "reset_peak", "reset_accumulated"]
    device: DeviceIndex = 0


class ChooseAttention(Record, frozen=True, tag=15):
    """A request for the number of the SDPBackend that the device would use."""

    tensors: tuple[Layout | None, ...]  # query, key, value, mask
    offsets: tuple[Count, ...]  # In elements. Only their alignment matters.
    requires_grad: tuple[bool, ...]
    dropout_p: float
    is_causal: bool
    enable_gqa: bool
    backends: tuple[int, ...]  # Those that are enabled, in order of priority.
    device: DeviceIndex = 0


class ChooseBatchNorm(Record, frozen=True, tag=16):
    """A request: would the device use cuDNN?"""

    tensors: tuple[Layout | None, ...]  # input, weight, bias, running mean, running variance
    training: bool
    eps: float


class Poison(Record, frozen=True, tag=17):
    """The client gave up halfway through writing this storage."""

    slot: Count


class Reserve(Record, frozen=True, tag=18):
    """A request: would these new storages fit? It is answered with the bytes left after them."""

    operation: str
    sizes_bytes: tuple[Count, ...]
    live_bytes: Count  # In the session's storages on that device now.
    device: DeviceIndex = 0


class CopyGenerator(Record, frozen=True, tag=19):
    """Give a generator another's state, and make it if it is new."""

    target: Count
    source: Count
    device: DeviceIndex = 0


class RecordEvent(Record, frozen=True, tag=20):
    event: Count
    device: DeviceIndex = 0


class DropEvent(Record, frozen=True, tag=21):
    event: Count


class TimeEvents(Record, frozen=True, tag=22):
    """A request for the milliseconds from each of these events to the next."""

    events: tuple[Count, ...]


class DefineGraph(Record, frozen=True, tag=23):
    number: Count
    graph: Graph


class DropGraph(Record, frozen=True, tag=24):
    number: Count


class ReportCompiling(Record, frozen=True, tag=25):
    """A request, answered with a Compiling."""


class ChooseRnn(Record, frozen=True, tag=26):
    """A request for the dtype in which cuDNN would run an RNN, or None if it would not."""

    dtype: Dtype
    autocast_dtype: Dtype | None
    device: DeviceIndex = 0


class ConfigureAllocator(Record, frozen=True, tag=27):
    """A request, answered with why the settings cannot be followed, or with None."""

    settings: Annotated[str, msgspec.Meta(max_length=1024)]  # As in PYTORCH_ALLOC_CONF.


class DefineCapture(Record, frozen=True, tag=28):
    """A request to make a CUDA graph. It is answered with Done or NotCaptured."""

    number: Count
    device: DeviceIndex
    pool: Count  # Captures with the same one share their memory.
    results: list[tuple[Count, Count]]  # The slot and the bytes of each storage that outlives it.
    # Frees, calls of plans, Allocate, ResizeStorage and CopyGenerator. None if the program gave up.
    entries: list[int | list[Any]] | None


class Replay(Record, frozen=True, tag=29):
    number: Count


class DropCapture(Record, frozen=True, tag=30):
    number: Count


class ResumeUpdates(Record, frozen=True, tag=31):
    """The program has heard of every failure so far. See server/executor/holding.py."""


class Inherit(Record, frozen=True, tag=32):
    """`slot` replaces `source` as model state. With both the same, it is new optimizer state."""

    slot: Count
    source: Count
    state: int


class LimitMemory(Record, frozen=True, tag=33):
    """A request, answered with the share of the device that the session may now use."""

    fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] | None  # None changes nothing.
    device: DeviceIndex = 0


class Housekeeping(Record, frozen=True, tag=34):
    """A request for one of the calls in server/commands/cuda_calls.py, answered with its result."""

    name: str
    number: int | None = None
    device: DeviceIndex = 0


Command: TypeAlias = (
    Allocate
    | ResizeStorage
    | Write
    | Read
    | Define
    | Forget
    | Call
    | Adopt
    | Seed
    | DropGenerator
    | GetGeneratorState
    | SetGeneratorState
    | Configure
    | Synchronize
    | Memory
    | ChooseAttention
    | ChooseBatchNorm
    | Poison
    | Reserve
    | CopyGenerator
    | RecordEvent
    | DropEvent
    | TimeEvents
    | DefineGraph
    | DropGraph
    | ReportCompiling
    | ChooseRnn
    | ConfigureAllocator
    | DefineCapture
    | Replay
    | DropCapture
    | ResumeUpdates
    | Inherit
    | LimitMemory
    | Housekeeping
    | KeepCommand
)
REQUESTS = (
    Read,
    Call,
    GetGeneratorState,
    SetGeneratorState,
    Synchronize,
    Memory,
    ChooseAttention,
    ChooseBatchNorm,
    Reserve,
    TimeEvents,
    ReportCompiling,
    ChooseRnn,
    ConfigureAllocator,
    DefineCapture,
    LimitMemory,
    Housekeeping,
)


class Done(Record, frozen=True, tag=0):
    value: Any = None


class Failure(Record, frozen=True, tag=1):
    """Why a command failed. What it would have written keeps this, and so does all made from it."""

    command: int  # The number of the command that failed first.
    operation: str
    kind: str  # The name of the error's usual Python type.
    text: str
    is_mispredicted: bool = False  # A result had another shape or dtype than its plan.


class Called(Record, frozen=True, tag=2):
    outputs: tuple[Output, ...]
    resizes: tuple[Resize, ...]


class MemoryUse(Record, frozen=True, tag=3):
    # As in torch.cuda.memory_stats. A device that keeps none leaves the client to count its own
    # storages, and to take them from what is free.
    stats: dict[str, int] | None
    free_bytes: int
    total_bytes: int


class Compiling(Record, frozen=True, tag=4):
    seconds: float  # In the whole session.
    problem: str  # Why a graph runs without Inductor, if one has come to since the last report.


class NotCaptured(Record, frozen=True, tag=5):
    failure: Failure
    step: int | None  # The entry that failed, if it was one.


class Skipped(Record, frozen=True, tag=6):
    """Changes to the model's state were skipped for a failure. It travels as failures do."""

    failure: Failure
    first_command: int
    end_command: int | None = None  # None while they still are.


Reply: TypeAlias = Done | Failure | Called | MemoryUse | Compiling | NotCaptured | Skipped


def _pack_complex(value: object) -> msgspec.msgpack.Ext:
    if not isinstance(value, complex):
        raise NotImplementedError(f"A {type(value).__name__} cannot be sent.")
    return msgspec.msgpack.Ext(_COMPLEX_EXTENSION, _COMPLEX.pack(value.real, value.imag))


def _unpack_complex(code: int, data: memoryview) -> complex:
    if code != _COMPLEX_EXTENSION or len(data) != _COMPLEX.size:
        raise ValueError(f"unknown extension {code}")
    return complex(*_COMPLEX.unpack(data))


def decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    """Return a decoder for this type that also reads complex numbers."""
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_complex)


encode = msgspec.msgpack.Encoder(enc_hook=_pack_complex).encode
_ENTRIES = decoder(list[int | list[Any]])
_COMMAND = decoder(Command)
_REPLY = decoder(Reply)


def _decode(reader: "msgspec.msgpack.Decoder[Any]", data: Body, what: str) -> Any:
    try:
        return reader.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"{what} is malformed: {error}.") from error


def decode_entries(body: Body) -> list[Any]:
    """Split a COMMANDS frame. Entries stay as lists: running a plan needs no record."""
    entries: list[Any] = _decode(_ENTRIES, body, "A frame of commands")
    return entries


def is_read(entry: Any) -> bool:
    return entry.__class__ is list and entry[:1] == [Read.__struct_config__.tag]


def to_command(entry: list[Any]) -> Command:
    # Through bytes again, because msgspec.convert prepares its union of types on every call.
    try:
        data = encode(entry)
    except RecursionError as error:
        raise ProtocolError("A command is nested too deeply.") from error
    command: Command = _decode(_COMMAND, data, "A command")
    return command


def decode_reply(body: bytes) -> Reply:
    reply: Reply = _decode(_REPLY, body, "A reply")
    return reply
