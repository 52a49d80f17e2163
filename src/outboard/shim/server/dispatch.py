"""Make a function for each row of the table, which decodes its record and makes the call."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from outboard.errors import ProtocolError
from outboard.shim.rows import HANDLES, Call, Kind, Param
from outboard.shim.server.libraries import Failed, call

MAX_RESULT_BYTES = 4 << 20
INVALID_HANDLE = 400
ON_HOST = 1 << 63
_MAX_SCALAR_BYTES = 16
_STREAM = HANDLES.index("Stream")
Handler: TypeAlias = Callable[[memoryview], list[Any]]


class Handles:
    def __init__(self) -> None:
        self.context = 0  # The id of the one that is current.
        # By id: its type, the driver's handle, and its context.
        self.real: dict[int, tuple[int, int, int]] = {}
        self.when_streams_end: Callable[[], None] = lambda: None

    def find(self, number: int, kind: int) -> int:
        if number <= 1 and kind == _STREAM:
            return number
        found = self.real.get(number)
        if found is None or found[0] != kind:
            raise Failed(INVALID_HANDLE)
        return found[1]

    def forget(self, context: int) -> None:
        self.real = {n: found for n, found in self.real.items() if context not in (n, found[2])}
        self.when_streams_end()


def _buffer(size: int, data: memoryview | bytes = b"") -> Any:
    """Aligned, and with zeros after it: text then ends, and a scalar of any size is there."""
    made = (ctypes.c_uint64 * (size // 8 + 1 + _MAX_SCALAR_BYTES // 8))()
    memoryview(made).cast("B")[: len(data)] = data
    return made


def _size(param: Param, word: int, words: tuple[int, ...]) -> int:
    if param.kind in (Kind.SCALAR, Kind.RESULT):
        is_right = word - ON_HOST <= _MAX_SCALAR_BYTES
    else:
        is_right = param.kind is Kind.TEXT or word == (
            param.size if param.size_param < 0 else words[param.size_param]
        )
    if not is_right or (param.kind is Kind.OUT and word > MAX_RESULT_BYTES):
        raise ProtocolError(f"{param.name} has a size of {word}.")
    return word - ON_HOST if param.kind in (Kind.SCALAR, Kind.RESULT) else word


def make_handler(row: Call, handles: Handles, own: Callable[..., bytes | None] | None) -> Handler:
    """`own` stands in for the library's function. It gets views for bytes, and may return more."""
    layout, params = struct.Struct(f"<{len(row.params)}Q"), list(enumerate(row.params))
    pointers = [(at, p) for at, p in params if p.kind >= Kind.IN]
    named = [(at, p) for at, p in params if Kind.HANDLE <= p.kind <= Kind.FREED]
    results: dict[int, Any] = {}  # Reused: a download's fresh pages would cost more than its copy.

    def handle(body: memoryview) -> list[Any]:
        words, start, reply = layout.unpack_from(body), layout.size, []
        arguments: list[Any] = list(words)
        for at, param in pointers:
            if param.kind >= Kind.SCALAR and words[at] < ON_HOST:
                continue
            size = _size(param, words[at], words)
            if param.kind in (Kind.OUT, Kind.RESULT):
                if at not in results or len(results[at]) * 8 < size + _MAX_SCALAR_BYTES:
                    results[at] = _buffer(size)
                reply.append(memoryview(results[at]).cast("B")[:size])
                arguments[at] = reply[-1] if own else results[at]
            elif len(data := body[start : start + size]) == size:
                arguments[at], start = data if own else _buffer(size, data), start + size
            else:
                raise ProtocolError(f"{param.name} is cut short.")
        for at, param in named:
            is_new = param.kind is Kind.NEW
            arguments[at] = _buffer(8) if is_new else handles.find(words[at], param.handle)
        more = own(*arguments) if own else call(row.symbol, *arguments)  # type: ignore[func-returns-value]
        for at, param in named:
            if param.kind is Kind.NEW:
                handles.real[words[at]] = param.handle, arguments[at][0], handles.context
            elif param.kind is Kind.FREED:
                del handles.real[words[at]]
                if param.handle == _STREAM:
                    handles.when_streams_end()
        return [*reply, more] if more else reply

    return handle
