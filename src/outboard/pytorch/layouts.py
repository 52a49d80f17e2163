"""Between PyTorch's tensors and the protocol's layouts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.wire.graphs import SPARSE_PARTS, Sparse
from outboard.wire.plans import DTYPE_NAMES, Bits, Layout

DTYPES = {n: getattr(torch, name) for n, name in enumerate(DTYPE_NAMES) if hasattr(torch, name)}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
META = torch.device("meta")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a dtype, sizes and strides describe the tensor."""
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(DTYPE_NUMBERS[tensor.dtype], tuple(tensor.shape), tensor.stride())


def dense_layout_of(tensor: torch.Tensor) -> Layout:
    """Return the layout of a new tensor that is made like this one."""
    layout = layout_of(tensor)
    return layout if layout.is_dense else layout_of(torch.empty_like(tensor, device=META))


def hint_of(size: Any) -> Any:
    """Return the value that a traced size has now, or None. Unlike int(), this does not fix it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def meta_tensor(layout: Layout) -> torch.Tensor:
    dtype = DTYPES[layout.dtype]
    tensor = torch.empty_strided(layout.sizes, layout.strides, dtype=dtype, device=META)
    return with_bits(tensor, layout.bits)


def with_bits(tensor: torch.Tensor, bits: int) -> torch.Tensor:
    if bits & Bits.CONJ:
        tensor = tensor.conj()
    return internals.negative_view(tensor) if bits & Bits.NEG else tensor


def sparse_tensor(record: Sparse, parts: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Make a sparse tensor over its dense parts, without reading them."""
    options: Any = {"size": record.sizes, "device": device, "check_invariants": False}
    if record.layout == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=record.is_coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=getattr(torch, record.layout), **options)


def describe_sparse(tensor: torch.Tensor, describe_part: Callable[[torch.Tensor], Any]) -> Sparse:
    parts, is_coalesced = sparse_parts(tensor), tensor.is_sparse and tensor.is_coalesced()
    name = str(tensor.layout).removeprefix("torch.")
    return Sparse(name, tuple(tensor.shape), tuple(map(describe_part, parts)), is_coalesced)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return a sparse tensor's dense parts. Any other tensor has none."""
    names = SPARSE_PARTS.get(str(tensor.layout).removeprefix("torch."), ())
    return [getattr(tensor, name)() for name in names]
