"""The form of a row of the call table. Its parameters are written like C's, with these types:

int, size_t, ...     A value.
DevPtr               An address on the device.
Stream, Event, ...   A handle. `Stream*` makes one, and `~Stream` ends one.
int*, size_t*, ...   A result of that size.
In[n], Out[n]        Bytes on the host. n is a number, or the name of a parameter.
Str                  Text.
Scalar[n], Result[n] cuBLAS's: n bytes on the host, or on the device, by the pointer mode.
                     With 0, the call's compute type decides.
Ptr, dim3, ...       Only for calls that are answered in the client.
"""

import enum
import re
from dataclasses import dataclass
from functools import cached_property

CUDA_VERSION = 13000
HANDLES = (
    *("Context", "Module", "Function", "Stream", "Event", "Link", "Library", "Kernel", "Blas"),
    *("Graph", "GraphExec", "Pool"),
)
SIZES = {
    "uint8_t": 1,
    "uint16_t": 2,
    "int": 4,
    "unsigned": 4,
    "float": 4,
    "size_t": 8,
    "int64_t": 8,
    "DevPtr": 8,
    "Ptr": 8,
    "dim3": 12,
    "Extent": 24,
    "Pitched": 32,
}


class Mode(enum.Enum):
    LOCAL = "answered in the client, or made of other calls"
    BATCH = "queued, with no wait"
    FIRST = "waits once for each distinct set of arguments"
    WAIT = "waits"
    NOTICE = "is answered later, with no wait"


class Kind(enum.IntEnum):
    VALUE = 0
    ADDRESS = 1
    HANDLE = 2
    NEW = 3
    FREED = 4
    IN = 5
    OUT = 6
    TEXT = 7
    SCALAR = 8
    RESULT = 9


@dataclass(frozen=True)
class Param:
    name: str
    kind: Kind
    c_type: str
    size: int = 0  # Of the bytes that it points to,
    size_param: int = -1  # or else the position of the parameter that gives it.
    handle: int = 0


_SIZED = {
    "In": (Kind.IN, "const void*"),
    "Out": (Kind.OUT, "void*"),
    "Scalar": (Kind.SCALAR, "const void*"),
    "Result": (Kind.RESULT, "void*"),
}


def _param(type_name: str, name: str, names: list[str]) -> Param:
    bare = type_name.strip("~*")
    if sized := re.fullmatch(r"(\w+)\[(\w+)\]", type_name):
        size = (int(sized[2]), -1) if sized[2].isdigit() else (0, names.index(sized[2]))
        return Param(name, *_SIZED[sized[1]], *size)
    if bare in HANDLES:
        kind = Kind.NEW if "*" in type_name else Kind.FREED if "~" in type_name else Kind.HANDLE
        return Param(name, kind, "Id*" if kind is Kind.NEW else "Id", handle=HANDLES.index(bare))
    if bare == "Str":
        return Param(name, Kind.TEXT, "const char*")
    if "*" in type_name:
        return Param(name, Kind.OUT, type_name, SIZES[bare])
    return Param(name, Kind.ADDRESS if bare == "DevPtr" else Kind.VALUE, bare)


@dataclass(frozen=True)
class Call:
    symbol: str  # With its ABI's suffix, such as _v2.
    signature: str
    mode: Mode = Mode.LOCAL
    since: int = 0  # For the driver: the CUDA version that brought this ABI.
    by_hand: bool = False  # The client's side is in csrc/, as it is for every local call.
    alias: str = ""  # A call of the driver's that does the same, with the same arguments.
    returns: str = "int"
    needs_context: bool = True
    allows_null: bool = False  # Its first result may be a null pointer.
    handles_errors: bool = False  # It runs after a failure, and its status is no new error.
    is_upload: bool = False  # It gives a later stream synchronize no reason to wait.
    joins: bool = False  # Several in a row travel as one record.

    @property
    def name(self) -> str:
        return re.sub(r"_v\d$", "", self.symbol)

    @property
    def is_blas(self) -> bool:
        return self.symbol.startswith(("cublas", "lt_"))

    @cached_property
    def params(self) -> tuple[Param, ...]:
        pairs = [text.split() for text in self.signature.split(",") if text]
        return tuple(_param(kind, name, [name for _, name in pairs]) for kind, name in pairs)


LOCAL, BATCH, FIRST, WAIT, NOTICE = Mode
