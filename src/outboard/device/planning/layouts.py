"""Between PyTorch's tensors and the protocol's layouts."""

from typing import Any

import torch

from outboard.wire.plans import DTYPE_NAMES, Bits, Layout

DTYPES = {n: getattr(torch, name) for n, name in enumerate(DTYPE_NAMES) if hasattr(torch, name)}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
META = torch.device("meta")


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(DTYPE_NUMBERS[tensor.dtype], tuple(tensor.shape), tensor.stride())


def hint_of(size: Any) -> Any:
    """Return the value that a traced size has now, or None. Unlike int(), this does not fix it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def meta_tensor(layout: Layout) -> torch.Tensor:
    dtype = DTYPES[layout.dtype]
    tensor = torch.empty_strided(layout.sizes, layout.strides, dtype=dtype, device=META)
    if layout.bits & Bits.CONJ:
        tensor = tensor.conj()
    return torch._neg_view(tensor) if layout.bits & Bits.NEG else tensor
