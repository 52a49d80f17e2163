"""Kernel launches: the calls whose speed counts, so their records are read here, in one loop.

A record holds any number of them. Each has a head, of all but its arguments. Programs repeat their
heads, so the call for one is made ready once.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from outboard.errors import ProtocolError
from outboard.shim.rows import HANDLES
from outboard.shim.server.dispatch import Handles
from outboard.shim.server.libraries import Failed, function

MAX_ARGUMENT_BYTES = 32 << 10
MAX_PREPARED = 1 << 14
_HEAD = struct.Struct("<5Q11I")
_CONFIG, _ATTRIBUTE = struct.Struct("<7I4xQQI4x"), struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER = 2, 4
_FUNCTION, _STREAM = HANDLES.index("Function"), HANDLES.index("Stream")


class Launches:
    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._block = (ctypes.c_char * MAX_ARGUMENT_BYTES)()
        # By head: the call, the part of the block that it reads, and the size of that.
        self._prepared: dict[bytes, tuple[Callable[[], int], memoryview, int]] = {}
        handles.when_streams_end = self._prepared.clear

    def run(self, body: memoryview) -> list[Any]:
        data, at, find, head_bytes = bytes(body), 0, self._prepared.get, _HEAD.size
        end = len(data)
        while at < end:
            head = data[at : (at := at + head_bytes)]
            launch, block, size = find(head) or self._prepare(head)
            if size:
                block[:] = data[at : (at := at + size)]
            if status := launch():
                raise Failed(status)
        return []

    def _prepare(self, head: bytes) -> tuple[Callable[[], int], memoryview, int]:
        kernel, stream, _, size, _, *shape, is_cooperative, x, y, z = _HEAD.unpack(head)
        if size > MAX_ARGUMENT_BYTES:
            raise ProtocolError(f"A launch has {size} bytes of arguments.")
        kernel = ctypes.c_void_p(self._handles.find(kernel, _FUNCTION))
        stream = self._handles.find(stream, _STREAM)
        extra = None
        if size:  # The last word is the size, to which the fourth points.
            extra = (ctypes.c_uint64 * 6)(1, ctypes.addressof(self._block), 2, 0, 0, size)
            extra[3] = ctypes.addressof(extra) + 40
        options = [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] * bool(is_cooperative)
        options += [_ATTRIBUTE.pack(_CLUSTER, x, y, z)] * bool(x)
        # With no declared types, ctypes spends least on each argument.
        if options:
            config = ctypes.create_string_buffer(bytes(_CONFIG.size) + b"".join(options))
            first = ctypes.addressof(config) + _CONFIG.size
            _CONFIG.pack_into(config, 0, *shape, stream, first, len(options))
            launch = functools.partial(function("cuLaunchKernelEx", 0), config, kernel, None, extra)
        else:
            arguments = (kernel, *shape, ctypes.c_void_p(stream), None, extra)
            launch = functools.partial(function("cuLaunchKernel", 0), *arguments)
        if len(self._prepared) >= MAX_PREPARED:
            self._prepared.clear()
        self._prepared[head] = launch, memoryview(self._block).cast("B")[:size], size
        return self._prepared[head]
