"""Which kernel each operation gets: the core's, which sends it to the server, or one in Python."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outboard.device.core import core
from outboard.device.kernels import extremes, padding, sparse
from outboard.pytorch import internals
from outboard.wire.own_operations import OWN_OPERATIONS

PYTHON_KERNELS: dict[str, Callable[..., Any]] = {
    "_efficientzerotensor": torch.zeros,
    "record_stream": lambda tensor, stream: None,  # There is one stream.
    "_nested_tensor_from_mask": padding.from_mask,
}
# Their composite kernels only allocate, change a layout or look at one, so they run here.
# Several alias their input without saying so. The core and sparse.py have the kernels.
_LOCAL = {
    *("empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"),
    *("resize", "resize_as", "_resize_output", "_resize_output_", "set", "lift"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
    *("is_set_to", "is_same_size", "_has_same_storage_numel", "is_pinned", "_pin_memory"),
    *("dense_dim", "sparse_dim", "is_coalesced", "_new_zeros_with_same_feature_meta"),
    *("_assert_tensor_metadata", "_pack_padded_sequence"),
    *("copy_", "_local_scalar_dense"),
    *("_sparse_compressed_tensor_with_dims", "sparse_compressed_tensor", "sparse_coo_tensor"),
    "_embedding_bag_backward",
    *("_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr", "_to_sparse_bsc"),
    *PYTHON_KERNELS,
}
# The values of their Scalars decide the shape of the result.
_KEYED_BY_VALUE = {"arange", "range"}

_aten = torch.library.Library("aten", "IMPL")
_own = torch.library.Library("outboard", "FRAGMENT")


def remote_operations() -> Iterator[tuple[str, bool]]:
    """Yield each ATen operation to send whole, and whether it is keyed by value.

    Each needs a kernel of its own: under a mere fallback, PyTorch's composite defaults would
    split fused and `_foreach` operations into many small ones.
    """
    has_kernel = internals.has_kernel_for
    for name in internals.all_operations():
        qualified, _, overload = name.partition(".")
        namespace, _, base_name = qualified.partition("::")
        if namespace != "aten" or base_name in _LOCAL:
            continue
        if has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if not _changes_only_layout(qualified, overload):
            yield name, base_name in _KEYED_BY_VALUE


def _changes_only_layout(qualified: str, overload: str) -> bool:
    if qualified.endswith("_"):
        handle = internals.get_overload(qualified, overload)
        return handle is not None and torch.Tag.inplace_view in handle[2]
    results = internals.get_schema(qualified, overload).returns
    return any(result.alias_info and not result.alias_info.is_write for result in results)


def register_kernels() -> None:
    for name, keyed_by_value in remote_operations():
        core.register_operation(name, keyed_by_value)
    for name, kernel in PYTHON_KERNELS.items():
        _aten.impl(name, kernel, "PrivateUse1")
    for name in extremes.NAMES:
        op = getattr(torch.ops.aten, name).default
        kernel = functools.partial(
            extremes.reduce, op, torch.library.get_kernel(op, "AutogradPrivateUse1")
        )
        _aten.impl(name, kernel, "AutogradPrivateUse1", with_keyset=True)
    for name, kernel, key in sparse.kernels():
        _aten.impl(name, kernel, key)
    for name, row in OWN_OPERATIONS.items():
        _own.define(name.partition("::")[2] + row.signature)
        _own.impl(name, torch.library.fallthrough_kernel, "Autograd")
        core.register_operation(name, True)
