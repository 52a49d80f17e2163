"""Have Dynamo treat outboard's Python as it treats PyTorch's own."""

import os
import types
from typing import Any

import torch

import outboard
from outboard.device.build import MODULE_NAME

_OURS = os.path.dirname(outboard.__file__) + os.sep


def install() -> None:
    rules: Any = torch._dynamo.trace_rules
    utilities: Any = torch._dynamo.utils
    is_skipped, warn_once = rules.check, utilities.warn_once

    def check(code: Any, *rest: Any, **keywords: Any) -> Any:
        """It may follow a call into our functions, but never starts a graph in one."""
        is_ours = isinstance(code, types.CodeType) and code.co_filename.startswith(_OURS)
        return is_ours or is_skipped(code, *rest, **keywords)

    def warn_of_others(message: str, stacklevel: int = 1) -> None:
        """A call of the core ends a graph, as one of CUDA's would. Its user can do nothing."""
        if MODULE_NAME not in message and "pybind11_object" not in message:
            warn_once(message, stacklevel + 1)

    rules.check, utilities.warn_once = check, warn_of_others
