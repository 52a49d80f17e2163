"""Plans: an operation with the layouts of its inputs, its structural arguments and its outputs.

The native core writes arguments and reads outputs in these forms. What changes from call to call is
not here: it travels as operands, one for each argument that is not None, a Constant or the Device.
"""

import enum
import math
import operator
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
MAX_DEVICES = 16
DeviceIndex: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MAX_DEVICES)]

# In the order of c10::ScalarType, which only ever grows at its end.
DTYPE_NAMES = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
    *("quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"),
    *("uint16", "uint32", "uint64"),
    *(f"uint{bits}" for bits in range(1, 8)),
    *(f"int{bits}" for bits in range(1, 8)),
    *("float8_e8m0fnu", "float4_e2m1fn_x2"),
)
Dtype: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=len(DTYPE_NAMES))]


class Bits(enum.IntEnum):
    """What a tensor has yet to apply to its stored values."""

    CONJ = 1
    NEG = 2


class State(enum.IntEnum):
    """What a storage is to the model. A failed step leaves all but NONE as it was."""

    NONE = 0
    BUFFER = 1
    OPTIMIZER = 2
    PARAMETER = 3


class Phase(enum.IntEnum):
    """Where in a training step a call is."""

    OTHER = 0
    FORWARD = 1
    BACKWARD = 2


class Record(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A record that travels as an array that starts with its tag."""


class Constant(Record, frozen=True, tag=0):
    value: Any


class Layout(Record, frozen=True, tag=1):
    """A tensor on the device. Its operand is a slot, or `[slot, offset]` in elements."""

    dtype: Dtype
    sizes: tuple[Count, ...]
    strides: tuple[Count, ...]
    bits: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, both included."""
        if 0 in self.sizes:
            return 0
        return int(1 + sum(map(operator.mul, self.sizes, self.strides)) - sum(self.strides))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span, each in a place of its own."""
        expected = 1
        for step, n in sorted(zip(self.strides, self.sizes, strict=True)):
            if n > 1:
                if step != expected:
                    return 0 in self.sizes
                expected *= n
        return True

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}{list(self.sizes)}"


class HostScalar(Record, frozen=True, tag=2):
    """A 0-dim CPU tensor. Its operand is its value. A wrapped one stands for a Python number."""

    dtype: Dtype
    wrapped: bool = False


class Number(Record, frozen=True, tag=3):
    """A Scalar or a float. Its operand is its value. The kind is one of the letters `bifc`."""

    kind: str


class Numbers(Record, frozen=True, tag=4):
    """A list of Scalars, with a kind each. Its operand is the list, or the one value of all."""

    kinds: str


class Tensors(Record, frozen=True, tag=5):
    """A list of tensors. Its operand is a list with an operand, or None, for each."""

    items: tuple[Layout | HostScalar | None, ...]


class Generator(Record, frozen=True, tag=6):
    """A random number generator. Its operand is the generator's id."""


class Device(Record, frozen=True, tag=7):
    """The device that the operation runs on."""


class Same(Record, frozen=True, tag=8):
    """An output that is the argument at this position of the schema."""

    position: Count


Argument: TypeAlias = (
    Constant | Layout | HostScalar | Number | Numbers | Tensors | Generator | Device | None
)
Output: TypeAlias = Constant | Layout | Tensors | Same | None


class Operation(Record, frozen=True):
    name: str  # As in "aten::add.Tensor".
    schema_digest: int
    arguments: tuple[Argument, ...]
    writes: tuple[Count, ...] = ()  # The positions of the arguments that it writes.
    overwrites: bool = False  # Whether it writes them without reading them.
    # The position of the first new tensor that only the kernel's own backward reads. The server may
    # keep such auxiliary outputs in whatever form the kernel chose.
    first_auxiliary: Count | None = None
    device: DeviceIndex = 0  # Where the outputs and arguments are, except a copy's source.
    # The State of each device tensor among its arguments, if it writes any that is state.
    states: bytes | None = None
    phase: int = Phase.OTHER.value


class Resize(Record, frozen=True):
    """A new layout for an argument, which is the nth device tensor among all the arguments."""

    nth: Count
    layout: Layout


def base_name_of(operation: str) -> str:
    """Drop the overload, and ATen's namespace. A namesake in another namespace keeps its own."""
    return operation.partition(".")[0].removeprefix("aten::")


def schema_digest(schema: str) -> int:
    return zlib.crc32(schema.encode())


_WITHOUT_OPERAND = frozenset((type(None), Constant, Device))


def has_operand(argument: Argument) -> bool:
    return type(argument) not in _WITHOUT_OPERAND


def layouts_in(parts: Sequence[Argument | Output]) -> Iterator[Layout]:
    """Yield the device tensors among arguments or outputs, in the order that both sides use."""
    for part in parts:
        if isinstance(part, Layout):
            yield part
        elif isinstance(part, Tensors):
            yield from layouts_in(part.items)
