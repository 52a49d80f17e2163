import ctypes
from pathlib import Path

import pytest
import torch

from outboard import building
from outboard.device.build import describe_build


class Native:
    """An object of harness.cpp. Its methods are the functions that start with its kind."""

    def __init__(self, library, kind):
        self._library, self._kind, self._self = library, kind, ()
        self._self = (self.new(),)

    def __getattr__(self, name):
        function = getattr(self._library, f"{self._kind}_{name}")
        function.restype = ctypes.c_uint64

        def call(*arguments):
            words = (*self._self, *arguments)
            return function(*(ctypes.c_uint64(w) if isinstance(w, int) else w for w in words))

        return call

    def bytes_of(self, name, *arguments):
        data = ctypes.c_void_p()
        size = getattr(self, name)(*arguments, ctypes.byref(data))
        return ctypes.string_at(data, size) if size else b""


@pytest.fixture(scope="session")
def native():
    """Return a function that makes a "reader" or an "outbox"."""
    core, home = describe_build(), Path(torch.__file__).parent
    sources = {name: text for name, text in core.sources.items() if name.startswith("link/")}
    sources |= building.read_sources(Path(__file__).parent)
    flags = ["-std=c++20", "-w", "-iquote.", f"-I{home}/include", "harness.cpp"]
    libraries = {"harness.so": [*flags, f"-L{home}/lib", "-lc10"]}
    build = building.Build("tests", "the harness", "C++20", core.identity, sources, libraries)
    library = ctypes.CDLL(build.ensure(print) / "harness.so")
    return lambda kind: Native(library, kind)
