"""The gradient of a whole tensor's `max()`, `min()` or median, computed as it is on CUDA.

For any other device, PyTorch's formula reads a value, and so would wait in every backward.
"""

import functools
from typing import Any

import torch
from torch.autograd import forward_ad

from outboard.pytorch import internals

NAMES = ("max", "min", "median", "nanmedian")


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, x: torch.Tensor) -> Any:
        value = op(x)
        ctx.save_for_backward(x, value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, value = ctx.saved_tensors
        is_chosen = (x == value).logical_or_(x.isnan().logical_and_(value.isnan()))
        return None, is_chosen * (gradient / is_chosen.sum())


@functools.cache
def _function_for(op: Any) -> Any:
    """Name the class so that its autograd node is MaxBackward or the like, as in PyTorch."""
    return type(op.overloadpacket.__name__.title(), (_Extreme,), {})


def _unrecorded(op: Any, x: torch.Tensor) -> Any:
    """The profiler has recorded this call already."""
    is_recording = internals.is_profiling()
    if is_recording:
        internals.enable_record_function(False)
    try:
        return _function_for(op).apply(op, x)
    finally:
        if is_recording:
            internals.enable_record_function(True)


def reduce(op: Any, native: Any, keys: Any, x: torch.Tensor) -> Any:
    """`native` is PyTorch's own kernel for autograd, which serves transforms and tracing."""
    is_plain = not (
        internals.are_transforms_active()
        or internals.tracing_state()
        or keys.has(internals.DispatchKey.Python)
        or forward_ad._current_level >= 0
    )
    if is_plain and x.requires_grad and torch.is_grad_enabled():
        return _unrecorded(op, x)
    return native.call_boxed(keys, x)
