"""Name the way out when a program dies of what the device lacks, in another library's words."""

import re
import sys
from typing import Any

from outboard.device.core import notify
from outboard.errors import ON_HOST

MAX_SEARCHED_CHARS = 10_000
_SIGNS = {
    "A native CUDA extension": (
        r"libcuda\.so|cudaErrorInsuff|driver version is insufficient|no CUDA-capable device"
        r"|Found no NVIDIA driver|(?i:must be (on|a) cuda|be a cuda tensor|is_cuda\(\))"
        r"|non-CUDA DeviceType|_cuda_getCurrentRawStream"
    ),
    "Sharing memory with another library": "rgpu for Dlpack|__cuda_array_interface__",
}


def install() -> None:
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        usual(kind, error, trace)
        text = " ".join(part[:MAX_SEARCHED_CHARS] for part in error.args if isinstance(part, str))
        if feature := next((name for name, sign in _SIGNS.items() if re.search(sign, text)), None):
            notify(f"{feature} does not work on a remote GPU. {ON_HOST}")

    sys.excepthook = report
