"""Run an operation on sparse tensors. They exist only for the call: slots hold their parts."""

from typing import Any

import torch

from outboard.pytorch.layouts import describe_sparse, sparse_parts
from outboard.server.operations.decode_call import device_among, resolve_node
from outboard.wire import graphs, messages

_CALL = messages.decoder(graphs.Node)


def run_sparse(
    call: str, inputs: list[torch.Tensor], written: list[torch.Tensor]
) -> tuple[list[torch.Tensor], str]:
    operands = [*inputs, *written]
    node = _CALL.decode(bytes.fromhex(call))
    op, arguments, keywords = resolve_node(node, operands, device_among(operands))
    declared = op._schema.arguments
    given: list[Any] = [*arguments, *(keywords.get(a.name) for a in declared[len(arguments) :])]
    watched = {
        position: _identity(value)
        for position, (value, a) in enumerate(zip(given, declared, strict=True))
        if a.alias_info and a.alias_info.is_write and _is_sparse(value)
    }
    returned = op(*arguments, **keywords)

    tensors: list[torch.Tensor] = []

    def describe(value: Any) -> Any:
        if _is_sparse(value):
            return describe_sparse(value, describe)
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return graphs.Ref(len(tensors) - 1)
        is_list = isinstance(value, list | tuple)
        return graphs.Items(tuple(map(describe, value))) if is_list else graphs.Plain(value)

    results = (returned,) if len(op._schema.returns) == 1 else returned or ()
    outcome = graphs.SparseOutcome(
        tuple(
            describe(None if kind.alias_info and kind.alias_info.is_write else result)
            for kind, result in zip(op._schema.returns, results, strict=True)
        ),
        {n: describe(given[n]) for n, before in watched.items() if _identity(given[n]) != before},
    )
    return tensors, messages.encode(outcome).hex()


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(sparse_parts(value))


def _identity(tensor: torch.Tensor) -> Any:
    places = [(part.data_ptr(), part.shape, part.stride()) for part in sparse_parts(tensor)]
    return tensor.shape, tensor.is_sparse and tensor.is_coalesced(), places
