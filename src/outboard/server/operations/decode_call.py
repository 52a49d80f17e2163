"""Turn the arguments of wire/graphs.py into PyTorch's own."""

from collections.abc import Sequence
from typing import Any

import torch

from outboard.pytorch.layouts import sparse_tensor
from outboard.server.operations.catalog import find_kernel
from outboard.wire import graphs


def resolve_node(
    node: graphs.Node, earlier: Sequence[Any], device: torch.device
) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return the operation, its arguments and its keywords."""
    kernel = find_kernel(node.name, node.schema_digest)
    # FX writes keywords and constants into source code, so only known names and literals pass.
    if kernel.op is None or not {p.name for p in kernel.parameters}.issuperset(node.keywords):
        raise ValueError(f"a call of {node.name} is malformed")
    return (
        kernel.op,
        [resolve_value(value, earlier, device) for value in node.arguments],
        {name: resolve_value(value, earlier, device) for name, value in node.keywords.items()},
    )


def resolve_value(value: graphs.Value, earlier: Sequence[Any], device: torch.device) -> Any:
    match value:
        case graphs.Plain(None | int() | float() | complex() | str()):
            return value.value
        case graphs.Ref():
            return earlier[value.number]
        case graphs.Items():
            return [resolve_value(item, earlier, device) for item in value.items]
        case graphs.CallDevice():
            return device
        case graphs.Named():
            named = vars(torch).get(value.name)
            if isinstance(named, torch.dtype | torch.layout | torch.memory_format):
                return named
        case graphs.Sparse() if value.layout in graphs.SPARSE_PARTS:
            return sparse_tensor(value, [earlier[part.number] for part in value.parts], device)
    raise ValueError(f"an argument is not one that rgpu sends: {value!r:.100}")


def device_among(tensors: Sequence[torch.Tensor]) -> torch.device:
    """A GPU's operands may include scalars on the CPU."""
    return next((t.device for t in tensors if t is not None and not t.is_cpu), torch.device("cpu"))
