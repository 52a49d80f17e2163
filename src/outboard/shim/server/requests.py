"""The requests of our own for devices, copies, events and graphs."""

import ctypes
import struct

from outboard.shim.rows import HANDLES
from outboard.shim.server import visible
from outboard.shim.server.dispatch import Handles
from outboard.shim.server.libraries import (
    NOT_SUPPORTED,
    Failed,
    attributes,
    call,
    function,
    word_from,
)

MIN_DRIVER = 12040  # For cuFuncGetParamInfo.
_ATTRIBUTES = 160
_NOT_READY, _EVENT = 600, HANDLES.index("Event")
_MAP_BYTES, _MAP_ALIGNMENT = 128, 128
_MAP_LAYOUT = struct.Struct("<6I5Q5Q5I5I")


def _address(data: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def _copy_2d(
    source: tuple[int, ...], target: tuple[int, ...], width: int, rows: int, stream: int
) -> None:
    """Each end is a type of memory, a host address, a device address and a pitch."""
    ends = [
        word
        for kind, host, device, pitch in (source, target)
        for word in (0, 0, kind, host, device, 0, pitch)
    ]
    call("cuMemcpy2DAsync_v2", (ctypes.c_uint64 * 16)(*ends, width, rows), stream)


class Requests:
    def __init__(self, handles: Handles) -> None:
        self._handles = handles

    def describe(self, has_mask: int, mask: memoryview) -> bytes:
        if has_mask:
            visible.narrow(bytes(mask).rstrip(b"\0").decode(errors="replace"))
        call("cuInit", 0)
        if (version := word_from("cuDriverGetVersion")) < MIN_DRIVER:
            print(
                "outboard: The server's NVIDIA driver is too old: the shim needs 580 or later.",
                flush=True,
            )
            raise Failed(NOT_SUPPORTED)
        numbers = [version]
        for device in range(word_from("cuDeviceGetCount")):
            numbers += attributes("cuDeviceGetAttribute", _ATTRIBUTES, device)
        return struct.pack(f"<{len(numbers)}I", *numbers)

    def upload(
        self, stream: int, to: int, pitch: int, rows: int, is_sync: int, size: int, data: memoryview
    ) -> None:
        """From memory that is not pinned, the driver has taken the bytes when it returns."""
        if rows > 1:
            _copy_2d(
                (1, _address(data), 0, size // rows), (2, 0, to, pitch), size // rows, rows, stream
            )
        else:
            call("cuMemcpyHtoDAsync_v2", to, _address(data), size, stream)
        if is_sync:  # Any stream may use the data next.
            call("cuStreamSynchronize", stream)

    def download(
        self, stream: int, source: int, pitch: int, rows: int, size: int, data: memoryview
    ) -> None:
        if rows > 1:
            _copy_2d(
                (2, 0, source, pitch),
                (1, _address(data), 0, size // rows),
                size // rows,
                rows,
                stream,
            )
        else:
            call("cuMemcpyDtoHAsync_v2", _address(data), source, size, stream)
        call("cuStreamSynchronize", stream)

    def finish_stream(self, stream: int) -> None:
        call("cuStreamSynchronize", stream)

    def finish_context(self) -> None:
        call("cuCtxSynchronize")

    def query_events(self, _: int, ids: memoryview) -> bytes:
        """Return a byte for each: whether it is done."""
        done = bytearray()
        for (number,) in struct.iter_unpack("<Q", ids):
            status = function("cuEventQuery", 1)(self._handles.find(number, _EVENT))
            if status not in (0, _NOT_READY):
                raise Failed(status)
            done.append(status == 0)
        return bytes(done)

    ask_of_events = query_events

    def set_peer_access(self, _: int, peer: int, is_on: int) -> None:
        call("cuCtxEnablePeerAccess", peer, 0) if is_on else call("cuCtxDisablePeerAccess", peer)

    def encode_tensor_map(self, result: memoryview, address: int, layout: memoryview) -> None:
        kind, rank, *options = _MAP_LAYOUT.unpack(layout)[:6]
        arrays = (bytes(layout[start:]) for start in (24, 64, 104, 124))
        room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
        made = ctypes.addressof(room) + -ctypes.addressof(room) % _MAP_ALIGNMENT
        call("cuTensorMapEncodeTiled", made, kind, rank, address, *arrays, *options)
        result[:] = ctypes.string_at(made, _MAP_BYTES)

    def cuGraphExecUpdate_v2(self, ready: int, graph: int, result: memoryview) -> None:
        """Its result matters when it fails."""
        if status := function("cuGraphExecUpdate_v2", 3)(ready, graph, _address(result)):
            raise Failed(status, bytes(result))
