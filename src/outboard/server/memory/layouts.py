"""Layouts in the form that the executor uses, and how a kernel's result is made to fit one."""

import functools
import weakref
from collections.abc import Container

import torch

from outboard.wire.plans import DTYPE_NAMES, Layout

DTYPES = {n: getattr(torch, name) for n, name in enumerate(DTYPE_NAMES) if hasattr(torch, name)}
_DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


class Mispredicted(RuntimeError):
    """A result has another shape or dtype than the client has already given its tensor."""


class View:
    """One object for each distinct layout, so that it hashes and compares by identity."""

    __slots__ = ("__weakref__", "bits", "dtype", "layout", "sizes", "span_bytes", "strides", "type")

    def __init__(self, layout: Layout) -> None:
        if len(layout.sizes) != len(layout.strides):
            raise ValueError(f"a layout has sizes {layout.sizes} and strides {layout.strides}")
        self.layout = layout
        self.dtype: torch.dtype = DTYPES[layout.dtype]
        self.sizes, self.strides, self.bits = layout.sizes, layout.strides, layout.bits
        self.span_bytes = layout.span * self.dtype.itemsize
        # PyTorch's bindings may take a tensor of one element for a number.
        self.type = layout.dtype, self.span_bytes == self.dtype.itemsize, not layout.sizes


_views: weakref.WeakValueDictionary[Layout, View] = weakref.WeakValueDictionary()


@functools.lru_cache(256)  # Several times quicker than the table alone.
def view_of(layout: Layout) -> View:
    view = _views.get(layout)
    if view is None:
        view = _views[layout] = View(layout)
    return view


def layout_of(tensor: torch.Tensor) -> Layout:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise NotImplementedError(
            "rgpu cannot hold a quantized or nested tensor, or a sparse one from this operation. "
            "Run it on the CPU."
        )
    return Layout(_DTYPE_NUMBERS[tensor.dtype], tuple(tensor.shape), tensor.stride())


def dense_layout_of(tensor: torch.Tensor) -> Layout:
    layout = layout_of(tensor)
    return layout if layout.is_dense else layout_of(torch.empty_like(tensor, device="meta"))


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def conform(
    result: torch.Tensor | None, view: View, device: torch.device, taken: Container[int] = ()
) -> torch.Tensor:
    """Return the result in exactly this layout, alone in a storage that is not among `taken`.

    The client makes views of it by its own arithmetic, so anything less would give wrong values.
    """
    if view.span_bytes == 0 and result is None:  # Meta kernels give an empty tensor for none.
        return torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=device)
    if result is None or result.dtype != view.dtype or result.shape != view.sizes:
        real = "nothing" if result is None else layout_of(result)
        raise Mispredicted(
            f"it returned {real} where PyTorch's meta kernel predicts {view.layout}. This session "
            "has learnt that, so run the call again. For a custom operation, correct its fake "
            "kernel. Otherwise this is a fault in outboard: please report it."
        )
    if _owns_its_bytes(result, view, device, taken):
        strides = result.stride()
        if strides == view.strides:
            return result
        steps = zip(view.sizes, strides, view.strides, strict=True)
        if view.span_bytes == 0 or all(n == 1 or real == wanted for n, real, wanted in steps):
            return result.as_strided(view.sizes, view.strides)
    fresh = torch.empty_strided(view.sizes, view.strides, dtype=view.dtype, device=device)
    return fresh.copy_(result)


def _owns_its_bytes(
    result: torch.Tensor, view: View, device: torch.device, taken: Container[int]
) -> bool:
    if result.device != device or result.storage_offset() or result._is_zerotensor():
        return False
    storage = result.untyped_storage()
    return (
        storage.nbytes() == view.span_bytes
        and storage.resizable()
        and storage._cdata not in taken
        and not (result.is_conj() or result.is_neg())
    )
