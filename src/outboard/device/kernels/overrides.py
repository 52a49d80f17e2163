"""Kernels that depend on which device the server has, registered when a session opens."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.core import core
from outboard.device.kernels import attention, cudnn, rnn_cells
from outboard.pytorch import internals
from outboard.wire.handshake import DeviceFacts

_FOURIER = [
    f"fft_{kind}fft{dims}" for kind in ("", "i", "r", "ir", "h", "ih") for dims in ("", "2", "n")
]
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}

_library: torch.library.Library | None = None
_registered_for: DeviceFacts | None = None


def _fourier(op: Any, x: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch refuses 16-bit floats here for every device but CUDA."""
    result = op.decompose(x.to(_WIDER.get(x.dtype, x.dtype)), *arguments, **keywords)
    if x.dtype not in (torch.float16, torch.complex32):
        return result
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def _overrides(device: DeviceFacts) -> dict[str, Callable[..., Any]]:
    if device.type == "cpu":
        return {
            "_thnn_fused_lstm_cell": rnn_cells.lstm_cell,
            "_thnn_fused_gru_cell": rnn_cells.gru_cell,
        }
    overrides: dict[str, Callable[..., Any]] = {
        "_scaled_dot_product_flash_attention_for_cpu": attention.flash_attention_on_cuda
    }
    for name in _FOURIER:
        overrides[name] = functools.partial(_fourier, getattr(torch.ops.aten, name).default)
    if device.cudnn_version:
        overrides["batch_norm"] = cudnn.batch_norm
        for cell in cudnn.RNN_MODES:
            for overload in ("input", "data"):
                overrides[f"{cell}.{overload}"] = functools.partial(cudnn.rnn, cell, overload)
    return overrides


def register_for(device: DeviceFacts) -> None:
    global _library, _registered_for
    if device == _registered_for:
        return
    previous, _library, _registered_for = _library, torch.library.Library("aten", "IMPL"), None
    if previous is not None:
        previous._destroy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in _overrides(device).items():
            # Above autograd, so that it records the operations that these call, and below it
            # for inference mode.
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _library.impl(name, kernel, key)
    composites = set(internals.operations_with_kernel("CompositeImplicitAutograd"))
    for name in (*composites.intersection(device.fused), *device.imported):
        # A custom one may be defined later. Its default kernel would run on this machine.
        is_known = internals.has_kernel(name)
        if not (is_known and internals.has_kernel_for(name, "PrivateUse1")):
            core.register_operation(name, name in device.imported)
    _registered_for = device
