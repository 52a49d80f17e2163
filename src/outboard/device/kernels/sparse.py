"""Sparse tensors: PyTorch's own, built here over dense parts that are on the server.

An operation that needs their values sends the parts and waits, because the number of elements in
its result depends on the data.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from outboard.device.api import devices
from outboard.device.planning.encode_call import describe_call
from outboard.device.planning.traits import traits_of
from outboard.errors import RemoteError, Unsupported
from outboard.pytorch import internals
from outboard.pytorch.layouts import describe_sparse, sparse_tensor
from outboard.wire import graphs, messages
from outboard.wire.own_operations import SPARSE

Key = internals.DispatchKey
# The CPU's kernels for these only arrange the parts, or call dense operations on them.
_ARRANGE = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("empty", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_", "zeros"),
    *("_indices", "_values", "indices", "values", "_nnz", "is_coalesced", "_coalesced_"),
    *("sparse_dim", "dense_dim", "_dimI", "_dimV", "is_pinned"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
    *("sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "resize_"),
    *("permute", "unsqueeze", "select", "_sparse_broadcast_to"),
}
_FROM_DENSE = (
    "_to_sparse",
    "_to_sparse.sparse_dim",
    *(f"_to_sparse_{n}" for n in ("csr", "csc", "bsr", "bsc")),
)
_OUTCOME = messages.decoder(graphs.SparseOutcome)


def kernels() -> Iterator[tuple[str, Any, str]]:
    """Yield an operation's name, its kernel, and the dispatch key to register that for."""
    registered_for = internals.operations_with_kernel
    for family in ("Sparse", "SparseCsr"):
        host_keys = internals.DispatchKeySet(getattr(Key, f"{family}CPU"))
        for name in registered_for(f"{family}CPU"):
            if not name.startswith("aten::"):
                continue
            kernel: Any = functools.partial(_send, name)
            if name.removeprefix("aten::").partition(".")[0] in _ARRANGE:
                kernel = functools.partial(_arrange, name, host_keys)
            elif name == "aten::add_.Tensor":
                kernel = _add_in_place
            elif name == "aten::_sparse_mm_reduce_impl_backward":
                kernel = _reduce_backward
            yield name, kernel, f"{family}PrivateUse1"
    for name in _FROM_DENSE:
        yield name, functools.partial(_send, f"aten::{name}"), "PrivateUse1"
    name = "aten::_embedding_bag_backward"  # It only chooses between a dense and a sparse kernel.
    yield name, functools.partial(_arrange, name, internals.DispatchKeySet(Key.CPU)), "PrivateUse1"


def _arrange(name: str, host_keys: Any, /, *arguments: Any, **keywords: Any) -> Any:
    arguments, keywords = devices.translate_call(arguments, keywords)
    tensors = (value.device for value in arguments if torch.is_tensor(value))
    named = next((d for d in (keywords.get("device"), *tensors) if d and d.type == "rgpu"), None)
    with devices.device(named):  # A new sparse tensor's parts are made on the current device.
        return traits_of(name).op.redispatch(host_keys, *arguments, **keywords)


def _add_in_place(target: torch.Tensor, other: Any, *, alpha: Any = 1) -> Any:
    """SGD adds an embedding's sparse gradient to its weights at each step. This does not wait."""
    is_plain = target.layout == torch.strided and other.is_sparse and other.sparse_dim() > 0
    if not (
        is_plain
        and target.is_floating_point()
        and target.dtype == other.dtype
        and target.shape == other.shape
    ):
        return _send("aten::add_.Tensor", target, other, alpha=alpha)
    return target.index_put_(tuple(other._indices()), other._values() * alpha, accumulate=True)


def _reduce_backward(*arguments: Any) -> Any:
    """The forward saves each maximum's place only under autograd, which the server never has."""
    if arguments[3] not in ("sum", "mean"):
        raise Unsupported(
            f"rgpu has no gradient for torch.sparse.mm with reduce={arguments[3]!r}.",
            "Run it on the CPU, which is the only device that PyTorch has it for.",
        )
    return _send("aten::_sparse_mm_reduce_impl_backward", *arguments)


def _send(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    traits = traits_of(name)
    declared = traits.schema.arguments
    given = [*arguments, *(keywords.get(a.name) for a in declared[len(arguments) :])]
    changed = [
        t for t in internals.tree_leaves([given[n] for n in traits.writes]) if torch.is_tensor(t)
    ]
    # Written tensors come last, as the server numbers them.
    tensors = {id(t): t for t in internals.tree_leaves(given) if torch.is_tensor(t)}
    read = [t for t in tensors.values() if not any(t is other for other in changed)]
    operands: list[torch.Tensor] = []
    described = {id(tensor): _describe(tensor, operands) for tensor in read}
    first_written = len(operands)
    described |= {id(tensor): _describe(tensor, operands) for tensor in changed}
    node = describe_call(traits.op, arguments, keywords, lambda tensor: described[id(tensor)])
    call = messages.encode(node).hex()
    try:
        made, text = torch.ops.outboard.sparse(
            call, operands[:first_written], operands[first_written:]
        )
    except RemoteError as error:
        if error.op == SPARSE.name:
            error.op, error.args = name, (str(error).replace(SPARSE.title, name, 1),)
        raise
    outcome = _OUTCOME.decode(bytes.fromhex(text))
    for position, value in outcome.replaced.items():
        _take_parts(given[position], _build(value, made))
    results = [
        _build(value, made) if position is None else given[position]
        for value, position in zip(outcome.results, traits.returned_arguments, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results) or None


def _describe(tensor: torch.Tensor, operands: list[torch.Tensor]) -> Any:
    if tensor.layout == torch.strided:
        operands.append(tensor)
        return graphs.Ref(len(operands) - 1)
    return describe_sparse(tensor, lambda part: _describe(part, operands))


def _build(value: graphs.Value, made: list[torch.Tensor]) -> Any:
    match value:
        case graphs.Ref():
            return made[value.number]
        case graphs.Items():
            return [_build(item, made) for item in value.items]
        case graphs.Sparse():
            parts = [made[part.number] for part in value.parts]
            return sparse_tensor(value, parts, parts[0].device)
    assert isinstance(value, graphs.Plain)
    return value.value


def _take_parts(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.is_sparse:
        target.sparse_resize_and_clear_(source.shape, source.sparse_dim(), source.dense_dim())
    else:
        target.resize_as_sparse_(source)
    target.copy_(source)
