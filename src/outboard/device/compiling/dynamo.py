"""Have Dynamo treat outboard's Python as it treats PyTorch's own."""

import os
import types
from typing import Any

import outboard
from outboard.device.build import MODULE_NAME
from outboard.pytorch import patching

_OURS = os.path.dirname(outboard.__file__) + os.sep


def install() -> None:
    is_skipped = patching.original("torch._dynamo.trace_rules:check")
    warn_once = patching.original("torch._dynamo.utils:warn_once")

    def check(code: Any, *rest: Any, **keywords: Any) -> Any:
        """Dynamo may follow a call into our functions, but must never start a graph in one."""
        is_ours = isinstance(code, types.CodeType) and code.co_filename.startswith(_OURS)
        return is_ours or is_skipped(code, *rest, **keywords)

    def warn_of_others(message: str, stacklevel: int = 1) -> None:
        """A call into the core breaks the graph, as a call into CUDA would. That is no news."""
        if MODULE_NAME not in message and "pybind11_object" not in message:
            warn_once(message, stacklevel + 1)

    patching.put("torch._dynamo.trace_rules:check", check)
    patching.put("torch._dynamo.utils:warn_once", warn_of_others)
