"""Which operations go to the server, and what their schemas do not say about them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from outboard.device.kernels import padding
from outboard.wire.graphs import SPARSE_OPERATION
from outboard.wire.plans import schema_digest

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
# They raise or size their results by the data, but lack PyTorch's tag for that.
_ALWAYS_WAIT = {
    "aten::_linalg_check_errors",
    "aten::_padded_dense_to_jagged_forward",
    SPARSE_OPERATION,
}
# They write their first argument without reading it.
_FILLS = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_"),
    *("random_", "uniform_"),
}
# Batch norm updates these in training, whatever its schema says.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# From this new tensor on, the results are only notes for the kernel's own backward.
_FIRST_NOTES = {
    **{f"_scaled_dot_product_{kind}_attention": 1 for kind in ("cudnn", "efficient", "flash")},
    **{f"_{kind}_attention_forward": 1 for kind in ("cudnn", "efficient", "flash")},
    "cudnn_batch_norm": 3,
}


@dataclass(frozen=True)
class Traits:
    name: str
    base_name: str  # Without the overload, and without the namespace if that is ATen.
    op: Any
    schema: torch.FunctionSchema
    digest: int
    keywords: tuple[str | None, ...]  # For each argument that can only be given by name.
    writes: tuple[int, ...]
    outs: tuple[int, ...]  # The written arguments that it may resize.
    statistics: tuple[int, ...]
    overwrites: bool
    first_note: int | None
    depends_on_data: bool
    takes_python_numbers: bool
    returned_arguments: tuple[int | None, ...]  # For each result, the argument that it is.

    def position_of(self, name: str) -> int | None:
        names = [argument.name for argument in self.schema.arguments]
        return names.index(name) if name in names else None


def remote_operations() -> Iterator[tuple[str, bool]]:
    """Yield each ATen operation to send whole, and whether it is keyed by value.

    Each needs a kernel of its own: under a mere fallback, PyTorch's composite defaults would
    split fused and `_foreach` operations into many small ones.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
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
        handle = torch._C._get_operation_overload(qualified, overload)
        return handle is not None and torch.Tag.inplace_view in handle[2]
    results = torch._C._get_schema(qualified, overload).returns
    return any(result.alias_info and not result.alias_info.is_write for result in results)


@functools.cache
def traits_of(name: str) -> Traits:
    qualified, _, overload = name.partition(".")
    namespace, _, base_name = qualified.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base_name)
    op = getattr(packet, overload or "default")
    schema = op._schema
    if namespace != "aten":
        base_name = qualified  # What we know of ATen's does not hold for a namesake.
    arguments = list(enumerate(schema.arguments))
    writes = tuple(i for i, a in arguments if a.alias_info and a.alias_info.is_write)
    outs = tuple(i for i in writes if schema.arguments[i].kwarg_only)
    tags = {tag for other in packet.overloads() for tag in getattr(packet, other).tags}
    results = [str(result.type) for result in schema.returns]
    return Traits(
        name=name,
        base_name=base_name,
        op=op,
        schema=schema,
        digest=schema_digest(str(schema)),
        keywords=tuple(a.name if a.kwarg_only else None for _, a in arguments),
        writes=writes,
        outs=outs,
        statistics=tuple(
            i for i, a in arguments if a.name in _RUNNING_STATISTICS and _updates(base_name)
        ),
        overwrites=base_name in _FILLS or (namespace == "aten" and bool(outs) and outs == writes),
        first_note=_FIRST_NOTES.get(base_name),
        depends_on_data=qualified in _ALWAYS_WAIT
        or torch.Tag.dynamic_output_shape in tags
        or (bool(results) and not any("Tensor" in result for result in results)),
        takes_python_numbers=torch._C._should_allow_numbers_as_tensors(base_name),
        returned_arguments=tuple(_aliased_argument(schema, result) for result in schema.returns),
    )


def _updates(base_name: str) -> bool:
    return "::" not in base_name and not base_name.endswith(
        ("backward", "_no_training", "_no_update", "_functional")
    )


def _aliased_argument(schema: torch.FunctionSchema, result: Any) -> int | None:
    for position, argument in enumerate(schema.arguments if result.alias_info else ()):
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set:
            return position
    return None
