"""Which calls look like mistakes, and so wait for the server's verdict.

The core tries each new call on the CPU: see csrc/aten/checks.h. This adds where CUDA differs from
that, and remembers what the server has run all the same.
"""

import re
from collections.abc import Hashable, Sequence

from outboard.device.planning.traits import Traits
from outboard.wire import plans
from outboard.wire.handshake import DeviceFacts

MAX_OVERRULED = 4096
_ONLY_THE_CPU_LACKS = re.compile(
    rb"not implemented for '(Half|BFloat16|ComplexHalf|Float8\w+)'|not supported on CPU"
)
# The first three are about the trial's made-up values. Every server counts integers with histc.
_NO_MISTAKE = re.compile(
    rb"not positive-definite|allocated size does not match|lengths along axis to sum"
    rb"""|"histogram_cpu" not implemented for '(Byte|Char|Short|Int|Long)'"""
)
_NUMBERS = re.compile(rb"\d+")


class Doubts:
    def __init__(self, device: DeviceFacts) -> None:
        self._is_cuda, self._lacking = device.type == "cuda", device.lacking
        self._overruled: set[Hashable] = set()

    def about(
        self, traits: Traits, arguments: Sequence[plans.Argument], objection: bytes
    ) -> Hashable | None:
        """Return the doubt, in a form that leaves out sizes."""
        lacking = self._lacking.get(traits.base_name, ())
        if not (objection or lacking):
            return None
        dtypes = frozenset(plans.DTYPE_NAMES[t.dtype] for t in plans.layouts_in(arguments))
        first = next(plans.layouts_in(arguments), None)
        is_lacking = first is not None and plans.DTYPE_NAMES[first.dtype] in lacking
        if _NO_MISTAKE.search(objection) or (
            self._is_cuda and _ONLY_THE_CPU_LACKS.search(objection)
        ):
            objection = b""
        doubt = traits.name, dtypes, _NUMBERS.sub(b"", objection)
        return doubt if (objection or is_lacking) and doubt not in self._overruled else None

    def overrule(self, doubt: Hashable, arguments: Sequence[plans.Argument]) -> None:
        if any(0 in tensor.sizes for tensor in plans.layouts_in(arguments)):
            return  # A kernel that has nothing to do may return before its checks.
        if len(self._overruled) >= MAX_OVERRULED:
            self._overruled.clear()
        self._overruled.add(doubt)
