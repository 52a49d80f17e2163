"""Commands and replies, in MessagePack.

The body of a COMMANDS frame is an array of entries:

    7                       frees the storage in slot 7
    [tag, fields...]        a command from this module
    [plan, operands...]     runs a plan; the slots for its new tensors follow the operands

Every entry but a free has a number: its place in the session, counted from 1. A request is a
command that gets a reply.
"""

import functools
import operator
import struct
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from outboard.errors import ProtocolError
from outboard.wire import caching, groups, kernels  # noqa: F401 (They have commands too.)
from outboard.wire.commands import Command, Request
from outboard.wire.graphs import Graph
from outboard.wire.plans import Count, DeviceIndex, Dtype, Layout, Operation, Output, Record, Resize

FIRST_PLAN = 64  # Smaller numbers are the tags of commands.
MAX_PLANS = 1 << 16
SCRATCH_SLOTS = 1 << 22  # The slots from here on exist only inside a capture.
# The server keeps a copy of what it sends until that is confirmed, so large tensors are read in
# pieces, a few at a time.
MAX_READ_BYTES = 4 << 20
COMPLEX_EXTENSION = 1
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


class Allocate(Command, frozen=True, tag=0):
    activity = "Allocating a tensor"
    slot: Count
    size_bytes: Count
    device: DeviceIndex = 0


class ResizeStorage(Command, frozen=True, tag=1):
    activity = "Resizing a tensor"
    slot: Count
    size_bytes: Count


class Write(Command, frozen=True, tag=2):
    """Store bytes. `total_bytes` may be more than `data`: UPLOAD frames then bring them."""

    activity = "Copying to the device"
    slot: Count
    offset_bytes: Count
    total_bytes: Count
    data: bytes
    device: DeviceIndex = 0


class Read(Request, frozen=True, tag=3):
    """A request for bytes, which come in DOWNLOAD frames before the reply."""

    activity = "Copying from the device"
    slot: Count
    offset_bytes: Count
    size_bytes: Annotated[int, msgspec.Meta(ge=0, le=MAX_READ_BYTES)]


class Define(Command, frozen=True, tag=4):
    is_vital = True
    plan: PlanNumber
    operation: Operation
    outputs: tuple[Output, ...]


class Forget(Command, frozen=True, tag=5):
    plan: PlanNumber


class Call(Request, frozen=True, tag=6):
    """A request to run an operation with unknown outputs. They are held for an Adopt."""

    plan: Count  # A Forget of it drops the outputs, as when Ctrl-C has cut the call short.
    operation: Operation
    operands: list[Any]
    # The client expects the operation to refuse its arguments, before it writes any of them.
    expects_failure: bool = False
    # For a capture, in which nothing runs: use zeros for its tensors, and keep no output.
    is_trial: bool = False


class Adopt(Command, frozen=True, tag=7):
    is_vital = True
    plan: Count
    slots: tuple[Count, ...]


class Seed(Command, frozen=True, tag=8):
    """Seed a generator, and make it if it is new. A device's default one has its index."""

    is_vital = True
    generator: Count
    seed: int
    device: DeviceIndex = 0


class DropGenerator(Command, frozen=True, tag=9):
    generator: Count


class GetGeneratorState(Request, frozen=True, tag=10):
    generator: Count


class SetGeneratorState(Request, frozen=True, tag=11):
    """A request, answered with the state's initial seed."""

    activity = "Setting a generator's state"
    generator: Count
    state: bytes


class Configure(Command, frozen=True, tag=12):
    is_vital = True
    default_dtype: Literal["float16", "bfloat16", "float32", "float64"]
    deterministic: Literal[0, 1, 2]  # As in torch.set_deterministic_debug_mode.
    switches: tuple[bool | str, ...]  # One for each of BACKEND_SWITCHES.


class Synchronize(Request, frozen=True, tag=13):
    """A request, answered when every device has finished all earlier work."""


class Memory(Request, frozen=True, tag=14):
    """A request, answered with a MemoryUse after the action."""

    action: Literal["measure", "empty_cache", "reset_peak", "reset_accumulated"]
    device: DeviceIndex = 0


class ChooseAttention(Request, frozen=True, tag=15):
    """A request for the number of the SDPBackend that the device would use."""

    activity = "aten::scaled_dot_product_attention"
    tensors: tuple[Layout | None, ...]  # query, key, value, mask
    offsets: tuple[Count, ...]  # In elements. Only their alignment matters.
    requires_grad: tuple[bool, ...]
    dropout_p: float
    is_causal: bool
    enable_gqa: bool
    backends: tuple[int, ...]  # The enabled ones, in order of priority.
    device: DeviceIndex = 0


class ChooseBatchNorm(Request, frozen=True, tag=16):
    """A request: would the device use cuDNN?"""

    activity = "aten::batch_norm"
    tensors: tuple[Layout | None, ...]  # input, weight, bias, running mean, running variance
    training: bool
    eps: float


class Poison(Command, frozen=True, tag=17):
    """The client gave up halfway through writing this storage."""

    slot: Count


class Reserve(Request, frozen=True, tag=18):
    """A request: would these new storages fit? It is answered with the bytes left after them."""

    operation: str
    sizes_bytes: tuple[Count, ...]
    live_bytes: Count  # In the session's storages on that device now.
    device: DeviceIndex = 0


class CopyGenerator(Command, frozen=True, tag=19):
    """Give a generator another's state, and make it if it is new."""

    is_vital = True
    target: Count
    source: Count
    device: DeviceIndex = 0


class RecordEvent(Command, frozen=True, tag=20):
    event: Count
    device: DeviceIndex = 0


class DropEvent(Command, frozen=True, tag=21):
    event: Count


class TimeEvents(Request, frozen=True, tag=22):
    """A request for the milliseconds from each of these events to the next."""

    activity = "Timing events"
    events: tuple[Count, ...]


class DefineGraph(Command, frozen=True, tag=23):
    number: Count
    graph: Graph


class DropGraph(Command, frozen=True, tag=24):
    number: Count


class ReportCompiling(Request, frozen=True, tag=25):
    """A request, answered with a Compiling."""


class ChooseRnn(Request, frozen=True, tag=26):
    """A request for the dtype in which cuDNN would run an RNN, or None if it would not."""

    activity = "A recurrent layer"
    dtype: Dtype
    autocast_dtype: Dtype | None
    device: DeviceIndex = 0


class ConfigureAllocator(Request, frozen=True, tag=27):
    """A request, answered with why the settings cannot be followed, or with None."""

    settings: Annotated[str, msgspec.Meta(max_length=1024)]  # As in PYTORCH_ALLOC_CONF.


class DefineCapture(Request, frozen=True, tag=28):
    """A request to make a CUDA graph. It is answered with Done or NotCaptured."""

    activity = "Capturing a CUDA graph"
    number: Count
    device: DeviceIndex
    pool: Count  # Captures with the same one share their memory.
    results: list[tuple[Count, Count]]  # The slot and the bytes of each storage that outlives it.
    # Frees, calls of plans, Allocate, ResizeStorage and CopyGenerator. None if the program gave up.
    entries: list[int | list[Any]] | None


class Replay(Command, frozen=True, tag=29):
    activity = "Replaying a CUDA graph"
    is_vital = True
    number: Count


class DropCapture(Command, frozen=True, tag=30):
    number: Count


class ResumeUpdates(Command, frozen=True, tag=31):
    """Every failure so far has been raised in the program. See server/executor/holding.py."""


class Inherit(Command, frozen=True, tag=32):
    """`slot` replaces `source` as model state. With both the same, it is new optimizer state."""

    slot: Count
    source: Count
    state: int


class LimitMemory(Request, frozen=True, tag=33):
    """A request, answered with the share of the device that the session may now use."""

    fraction: Annotated[float, msgspec.Meta(ge=0, le=1)] | None  # None changes nothing.
    device: DeviceIndex = 0


class CudaCall(Request, frozen=True, tag=34):
    """A request for one of the calls in server/commands/cuda_calls.py, answered with its result."""

    activity = "A call of torch.cuda"
    name: str
    number: int | None = None
    device: DeviceIndex = 0


def _list_commands() -> tuple[type[Command], ...]:
    kinds = (*Command.__subclasses__(), *Request.__subclasses__())
    commands = tuple(kind for kind in kinds if kind is not Request)
    for kind in commands:
        if tag_of(kind) >= FIRST_PLAN:
            raise TypeError(f"The tag of {kind.__name__} is a plan's number. Raise FIRST_PLAN.")
    return commands


def tag_of(kind: type[Record]) -> int:
    tag = kind.__struct_config__.tag
    assert isinstance(tag, int)
    return tag


COMMANDS = _list_commands()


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
    return msgspec.msgpack.Ext(COMPLEX_EXTENSION, _COMPLEX.pack(value.real, value.imag))


def _unpack_complex(code: int, data: memoryview) -> complex:
    if code != COMPLEX_EXTENSION or len(data) != _COMPLEX.size:
        raise ValueError(f"unknown extension {code}")
    return complex(*_COMPLEX.unpack(data))


def decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    """Return a decoder for this type that also reads complex numbers."""
    return msgspec.msgpack.Decoder(kind, ext_hook=_unpack_complex)


encode = msgspec.msgpack.Encoder(enc_hook=_pack_complex).encode
_READ = tag_of(Read)
_ENTRIES = decoder(list[int | list[Any]])
_COMMAND = decoder(functools.reduce(operator.or_, COMMANDS))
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
    return entry.__class__ is list and entry[:1] == [_READ]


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
