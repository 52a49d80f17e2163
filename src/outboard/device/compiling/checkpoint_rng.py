"""Random operations that a checkpointed graph runs again in its backward.

PyTorch's own wrappers for them know only its own devices. Ours run here, between two segments.
"""

from typing import Any

import torch

from outboard.device.api import rng
from outboard.pytorch import internals


def _device_of(arguments: Any, keywords: Any) -> Any:
    tensors = filter(torch.is_tensor, internals.tree_leaves(arguments))
    device = keywords.get("device") or next(tensors).device
    return None if device.type == "cpu" else device


def run_and_save_state(op: Any, *arguments: Any, **keywords: Any) -> Any:
    if device := _device_of(arguments, keywords):
        return rng.get_rng_state(device), op(*arguments, **keywords)
    return internals.rng_prims.run_and_save_rng_state(op, *arguments, **keywords)


def run_with_state(state: torch.Tensor, op: Any, *arguments: Any, **keywords: Any) -> Any:
    if not (device := _device_of(arguments, keywords)):
        return internals.rng_prims.run_with_rng_state(state, op, *arguments, **keywords)
    present = rng.get_rng_state(device)
    rng.set_rng_state(state, device)
    try:
        return op(*arguments, **keywords)
    finally:
        rng.set_rng_state(present, device)


def use_ours(module: torch.fx.GraphModule) -> None:
    ours = {
        internals.rng_prims.run_and_save_rng_state: run_and_save_state,
        internals.rng_prims.run_with_rng_state: run_with_state,
    }
    for node in module.graph.nodes:
        node.target = ours.get(node.target, node.target)
    module.recompile()
