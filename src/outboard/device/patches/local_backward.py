"""Explain why backward() fails on this machine's own GPU once the device is registered.

PyTorch allows one accelerator in a process. Autograd then has no stream for any other, and trips
an internal assertion (pytorch#161129).
"""

import functools
from typing import Any

from outboard.errors import Unsupported
from outboard.pytorch import patching

_ASSERTIONS = (
    "opt_ready_stream && opt_parent_stream",
    "opt_consumer_stream && opt_producer_stream",
)


def install() -> None:
    run_backward = patching.original("torch.autograd.graph:_engine_run_backward")

    @functools.wraps(run_backward)
    def explained(*arguments: Any, **keywords: Any) -> Any:
        try:
            return run_backward(*arguments, **keywords)
        except RuntimeError as error:
            if not any(assertion in str(error) for assertion in _ASSERTIONS):
                raise
            raise Unsupported(
                "backward() cannot run on this machine's own GPU (cuda or mps) after `import "
                "rgpu`, because PyTorch allows one accelerator in a process (pytorch#161129).",
                "Use separate processes: one that imports rgpu, and one for the local GPU.",
            ) from error

    for module in ("torch.autograd.graph", "torch.autograd"):
        patching.put(f"{module}:_engine_run_backward", explained)
