"""The requests of our own that load and link code."""

import ctypes
import itertools
import struct
from typing import Any

from outboard.shim.server.images import Images
from outboard.shim.server.libraries import Failed, attributes, call, function

_INVALID_VALUE, _FILE_NOT_FOUND = 1, 301
_FUNCTION_ATTRIBUTES = 16
_LOG_BYTES = 16 << 10
_PLAIN_OPTIONS = {*range(35)} - {*range(3, 7), *range(17, 20), *range(25, 29)}  # With no address.


class _Options:
    """The JIT keeps these addresses for as long as a link lasts."""

    def __init__(self, pairs: memoryview, has_logs: bool = True) -> None:
        given = [pair for pair in struct.iter_unpack("<QQ", pairs) if pair[0] in _PLAIN_OPTIONS]
        self._logs = [ctypes.create_string_buffer(_LOG_BYTES + 1) for _ in range(2 * has_logs)]
        for option, log in zip((3, 5), self._logs, strict=False):
            given += (option, ctypes.addressof(log)), (option + 1, _LOG_BYTES)
        options = (ctypes.c_int * len(given))(*(option for option, _ in given))
        self.arguments = len(given), options, (ctypes.c_uint64 * len(given))(*(v for _, v in given))

    def run(self, symbol: str, *arguments: Any) -> bytes:
        try:
            call(symbol, *arguments)
        except Failed as failure:
            raise Failed(failure.args[0], self.logs()) from None
        return self.logs()

    def logs(self) -> bytes:
        return b"".join(log.value + b"\0" for log in self._logs)


class Modules:
    def __init__(self, images: Images) -> None:
        self._images = images
        self._links: dict[int, _Options] = {}

    def load(self, module: Any, _: int, image: memoryview, __: int, pairs: memoryview) -> bytes:
        logs = self._load(module, whole := bytes(image), pairs)
        self._images.keep(whole)
        return logs

    def load_kept(self, module: Any, digest: memoryview, _: int, pairs: memoryview) -> bytes:
        if (image := self._images.find(bytes(digest))) is None:
            raise Failed(_FILE_NOT_FOUND)
        return self._load(module, image, pairs)

    def _load(self, module: Any, image: bytes, pairs: memoryview) -> bytes:
        options = _Options(pairs)
        return options.run("cuModuleLoadDataEx", module, image, *options.arguments)

    def look_up(self, found: Any, module: int, name: memoryview) -> bytes:
        """Return its attributes, and each argument's offset and size. No call counts those."""
        call("cuModuleGetFunction", found, module, bytes(name))
        numbers = attributes("cuFuncGetAttribute", _FUNCTION_ATTRIBUTES, found[0])
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        for index in itertools.count():
            status = function("cuFuncGetParamInfo", 4)(
                found[0], index, ctypes.byref(offset), ctypes.byref(size)
            )
            if status == _INVALID_VALUE:
                break
            if status:
                raise Failed(status)
            numbers += offset.value, size.value
        return struct.pack(f"<{len(numbers)}I", *numbers)

    def start_link(self, link: Any, _: int, pairs: memoryview) -> None:
        options = _Options(pairs)
        call("cuLinkCreate_v2", *options.arguments, link)
        self._links[link[0]] = options

    def add_to_link(
        self,
        link: int,
        kind: int,
        name: memoryview,
        size: int,
        data: memoryview,
        _: int,
        pairs: memoryview,
    ) -> bytes:
        own = _Options(pairs, has_logs=False)
        return self._links[link].run(
            "cuLinkAddData_v2", link, kind, bytes(data), size, bytes(name), *own.arguments
        )

    def complete_link(self, link: int) -> bytes:
        image, size = ctypes.c_void_p(), ctypes.c_size_t()
        logs = self._links[link].run(
            "cuLinkComplete", link, ctypes.byref(image), ctypes.byref(size)
        )
        return logs + ctypes.string_at(image, size.value)
