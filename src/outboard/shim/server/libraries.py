"""Load NVIDIA's libraries, and call them. Every argument of theirs that we use is a word."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path

from outboard.errors import CannotServe

NOT_SUPPORTED, BLAS_NOT_SUPPORTED = 801, 15
_UNKNOWN = 1 << 31


class Failed(Exception):
    """Its argument is a status."""


@functools.cache
def load(soname: str) -> ctypes.CDLL:
    wheels = (
        str(path) for entry in sys.path if (path := Path(entry, "nvidia/cu13/lib", soname)).exists()
    )
    for name in (soname, *wheels):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            if hasattr(library, "ob_enter"):  # A symbol of the shim's core.
                raise CannotServe(
                    f"The {soname} that it finds is the shim's own.",
                    "Start the server outside `outboard run --shim`.",
                )
            return library
    if soname == "libcuda.so.1":
        raise CannotServe(
            "This machine has no working NVIDIA driver: there is no libcuda.so.1.",
            "Run `outboard doctor` here.",
        )
    raise CannotServe(
        f"The shim's server has no {soname}.", "Run `pip install 'nvidia-cublas==13.*'` there."
    )


@functools.cache
def function(symbol: str, count: int) -> Callable[..., int]:
    soname = "libcuda.so.1"
    if symbol.startswith("cublas"):
        soname = "libcublasLt.so.13"
        if not symbol.startswith("cublasLt"):
            load(soname)  # In a wheel, the loader cannot find it by itself.
            soname = "libcublas.so.13"
    if not hasattr(load(soname), symbol):
        print(
            f"outboard: The server's {soname} has no {symbol}. Update it.",
            file=sys.stderr,
            flush=True,
        )
        raise Failed(BLAS_NOT_SUPPORTED if "blas" in soname else NOT_SUPPORTED)
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)((symbol, load(soname)))


def call(symbol: str, *arguments: object) -> None:
    if status := function(symbol, len(arguments))(*arguments):
        raise Failed(status)


def word_from(symbol: str, *arguments: object) -> int:
    """Call a function whose first argument is where it puts its result."""
    result = ctypes.c_uint64()
    call(symbol, ctypes.byref(result), *arguments)
    return result.value


def attributes(symbol: str, count: int, owner: int) -> list[int]:
    """Return every attribute of a device or a function. The client knows the mark of a gap."""
    numbers = [_UNKNOWN] * count
    for attribute in range(count):
        with contextlib.suppress(Failed):
            numbers[attribute] = word_from(symbol, attribute, owner)
    return numbers
