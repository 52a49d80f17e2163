"""Triton kernels: their functions' source, and the forms in which they are launched."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from outboard.wire.commands import Command, Request
from outboard.wire.plans import Count, Record

MAX_SOURCE_CHARS = 1 << 20


class Plain(Record, frozen=True, tag=0):
    """A number, a string or None."""

    value: Any


class Operand(Record, frozen=True, tag=1):
    """One of the lists that each launch brings."""

    among: Literal["inputs", "written", "numbers"]
    index: Count


class Items(Record, frozen=True, tag=2):
    items: "tuple[Value, ...]"
    fields: tuple[str, ...] | None = None  # Of a named tuple.


class Function(Record, frozen=True, tag=3):
    number: Count


class Imported(Record, frozen=True, tag=4):
    """Something that the server has too, as `module:attribute`."""

    name: str


class Made(Record, frozen=True, tag=5):
    """What that gives for these arguments, such as a dtype or a tensor descriptor."""

    maker: Imported
    arguments: "tuple[Value, ...]"


class Module(Record, frozen=True, tag=6):
    """One of the program's own, with only what the kernel uses of it."""

    name: str
    members: "dict[str, Value]"


Value: TypeAlias = Plain | Operand | Items | Function | Imported | Made | Module


class DefineFunction(Command, frozen=True, tag=40):
    number: Count
    name: str
    source: Annotated[str, msgspec.Meta(max_length=MAX_SOURCE_CHARS)]
    place: tuple[str, Annotated[int, msgspec.Meta(ge=1, le=10**6)]]  # Its file, and its line.
    scope: dict[str, Value]  # The variables that it uses.
    options: dict[str, Any] | None  # Of `triton.jit`. None is for a `constexpr_function`.


class DefineLaunch(Command, frozen=True, tag=41):
    """All of a launch that repeats. The first three of its numbers are the grid."""

    number: Count
    function: Count
    arguments: tuple[Value, ...]
    options: dict[str, Value]


class DescribeKernel(Request, frozen=True, tag=42):
    """A request for facts about what the last such launch compiled: `asm`, or the figures."""

    activity = "Describing a Triton kernel"
    launch: Count
    wants_code: bool


KernelCommand: TypeAlias = DefineFunction | DefineLaunch | DescribeKernel
