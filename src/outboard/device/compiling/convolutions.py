"""Trace convolutions with the strides that the server's kernels give them.

For a device that it does not know, PyTorch's fake kernel says "contiguous". Each compiled
convolution in channels-last would then be copied to that layout and back.
"""

from typing import Any

import torch

from outboard.pytorch import internals, patching


def install() -> None:
    native = patching.original("torch._C:_conv_determine_backend_memory_format")

    def memory_format(x: torch.Tensor, weight: torch.Tensor, backend: Any) -> Any:
        if x.device.type != "rgpu":
            return native(x, weight, backend)
        formats = (internals.suggest_memory_format(tensor) for tensor in (x, weight))
        return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)

    patching.put("torch._C:_conv_determine_backend_memory_format", memory_format)
