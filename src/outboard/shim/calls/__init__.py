"""The call table. The libraries, the server's dispatch and the list in the docs come from it."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from outboard.shim.calls import blas, requests, runtime
from outboard.shim.rows import LOCAL, Call

NAMES = Path(__file__).parent.with_name("names")


@dataclass(frozen=True)
class Library:
    name: str
    soname: str
    calls: tuple[Call, ...]
    not_supported: int  # This and the next are status codes.
    invalid_value: int

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        """Every function that NVIDIA's library exports."""
        return frozenset((NAMES / f"{self.name}.txt").read_text().split())

    @functools.cached_property
    def exports(self) -> dict[str, tuple[Call, bool]]:
        """Each symbol's call, and whether its default stream is the thread's own."""
        found = {call.symbol: (call, False) for call in self.calls}
        for call in self.calls:
            for symbol in (f"{call.symbol}_ptsz", f"{call.symbol}_ptds"):
                if symbol in self.symbols:
                    found[symbol] = call, True
        return found

    @property
    def stubs(self) -> list[str]:
        return sorted(self.symbols - self.exports.keys())


LIBRARIES = (
    Library("cuda", "libcuda.so.1", runtime.DRIVER_CALLS, 801, 1),
    Library("cudart", "libcudart.so.13", runtime.CALLS, 801, 1),
    Library("cublas", "libcublas.so.13", blas.CALLS, 15, 7),
    Library("cublasLt", "libcublasLt.so.13", blas.LT_CALLS, 15, 7),
)
# A call's number on the wire is its place here.
FORWARDED = tuple(
    call for call in (*requests.CALLS, *runtime.DRIVER_CALLS, *blas.CALLS) if call.mode is not LOCAL
)
TABLE_HASH = hashlib.sha256(repr(FORWARDED).encode()).hexdigest()[:16]
