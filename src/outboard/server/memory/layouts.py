"""Layouts in the form that the executor uses, and how a kernel's result is made to fit one."""

import functools
import weakref
from collections.abc import Container

import torch

from outboard.pytorch.layouts import DTYPES, is_plain, layout_of
from outboard.wire.plans import Layout


class Mispredicted(RuntimeError):
    """A result has another shape or dtype than the client has already given its tensor."""


class InternedLayout:
    """One object for each distinct layout, so that it hashes and compares by identity."""

    __slots__ = ("__weakref__", "bits", "dtype", "record", "sizes", "span_bytes", "strides", "type")

    def __init__(self, layout: Layout) -> None:
        if len(layout.sizes) != len(layout.strides):
            raise ValueError(f"a layout has sizes {layout.sizes} and strides {layout.strides}")
        self.record = layout
        self.dtype: torch.dtype = DTYPES[layout.dtype]
        self.sizes, self.strides, self.bits = layout.sizes, layout.strides, layout.bits
        self.span_bytes = layout.span * self.dtype.itemsize
        # PyTorch's bindings may take a tensor of one element for a number.
        self.type = layout.dtype, self.span_bytes == self.dtype.itemsize, not layout.sizes


_interned: weakref.WeakValueDictionary[Layout, InternedLayout] = weakref.WeakValueDictionary()


@functools.lru_cache(256)  # Several times quicker than the table alone.
def intern_layout(record: Layout) -> InternedLayout:
    layout = _interned.get(record)
    if layout is None:
        layout = _interned[record] = InternedLayout(record)
    return layout


def check_plain(tensor: torch.Tensor) -> torch.Tensor:
    if not is_plain(tensor):
        raise NotImplementedError(
            "rgpu cannot hold a quantized or nested tensor, or a sparse one from this operation. "
            "Run it on the CPU."
        )
    return tensor


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def conform(
    result: torch.Tensor | None,
    layout: InternedLayout,
    device: torch.device,
    taken: Container[int] = (),
) -> torch.Tensor:
    """Return the result in exactly this layout, alone in a storage that is not among `taken`.

    The client makes views of it by its own arithmetic, so anything less would give wrong values.
    """
    if layout.span_bytes == 0 and result is None:  # Meta kernels give an empty tensor for none.
        return torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=device)
    if result is None or result.dtype != layout.dtype or result.shape != layout.sizes:
        real = "nothing" if result is None else layout_of(check_plain(result))
        raise Mispredicted(
            f"it returned {real} where PyTorch's meta kernel predicts {layout.record}. This "
            "session has learnt that, so run the call again. For a custom operation, correct its "
            "fake kernel. Otherwise this is a fault in outboard: please report it."
        )
    if _owns_its_bytes(result, layout, device, taken):
        strides = result.stride()
        if strides == layout.strides:
            return result
        steps = zip(layout.sizes, strides, layout.strides, strict=True)
        if layout.span_bytes == 0 or all(n == 1 or real == wanted for n, real, wanted in steps):
            return result.as_strided(layout.sizes, layout.strides)
    fresh = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=device)
    return fresh.copy_(result)


def _owns_its_bytes(
    result: torch.Tensor, layout: InternedLayout, device: torch.device, taken: Container[int]
) -> bool:
    if result.device != device or result.storage_offset() or result._is_zerotensor():
        return False
    storage = result.untyped_storage()
    return (
        storage.nbytes() == layout.span_bytes
        and storage.resizable()
        and storage._cdata not in taken
        and not (result.is_conj() or result.is_neg())
    )
