"""Which calls are expected to fail. They wait for the server, so that the error is at the call.

The core tries each new call on the CPU: see csrc/aten/checks.h. This adds where CUDA differs from
the CPU, and remembers the false alarms.
"""

import re
from collections.abc import Hashable

from outboard.wire import plans
from outboard.wire.handshake import DeviceFacts

MAX_FALSE_ALARMS = 4096
_ONLY_THE_CPU_LACKS = re.compile(
    rb"not implemented for '(Half|BFloat16|ComplexHalf|Float8\w+)'|not supported on CPU"
    rb"|MKL FFT doesn't support tensors of type: (Half|BFloat16)"
    rb"""|"max_unpool\w+" not implemented for '(Byte|Char|Short|Int|Long)'"""
)
# The first three are about the trial's made-up values. Every server counts integers with histc.
_NO_MISTAKE = re.compile(
    rb"not positive-definite|allocated size does not match|lengths along axis to sum"
    rb"""|"histogram_cpu" not implemented for '(Byte|Char|Short|Int|Long)'"""
)
_NUMBERS = re.compile(rb"\d+")


class ExpectedFailures:
    def __init__(self, device: DeviceFacts) -> None:
        self._is_cuda, self._lacking = device.type == "cuda", device.lacking
        self.false_alarms: set[Hashable] = set()

    def suspect(self, call: plans.Operation, cpu_error: bytes) -> Hashable | None:
        """If the call is expected to fail, return the suspicion, in a form without sizes."""
        lacking = self._lacking.get(plans.base_name_of(call.name), ())
        if not (cpu_error or lacking):
            return None
        dtypes = [plans.DTYPE_NAMES[tensor.dtype] for tensor in plans.layouts_in(call.arguments)]
        is_lacking = bool(dtypes) and dtypes[0] in lacking
        if _NO_MISTAKE.search(cpu_error) or (
            self._is_cuda and _ONLY_THE_CPU_LACKS.search(cpu_error)
        ):
            cpu_error = b""
        suspicion = call.name, frozenset(dtypes), _NUMBERS.sub(b"", cpu_error)
        is_new = suspicion not in self.false_alarms
        return suspicion if (cpu_error or is_lacking) and is_new else None

    def note_false_alarm(self, suspicion: Hashable, call: plans.Operation) -> None:
        shapes = [tensor.sizes for tensor in plans.layouts_in(call.arguments)]
        if any(0 in sizes for sizes in shapes) or (shapes and not any(shapes)):
            return  # A kernel that has nothing to do may return before its checks.
        if len(self.false_alarms) >= MAX_FALSE_ALARMS:
            self.false_alarms.clear()
        self.false_alarms.add(suspicion)
