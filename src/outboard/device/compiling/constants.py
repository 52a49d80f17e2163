"""Let a compiled graph's constants outlive their session, as the graph itself does.

Tracing makes `torch.tensor([...], device=...)` once, on the device, and keeps it in the graph.
"""

import functools
from collections.abc import Callable

import torch

from outboard.device import session
from outboard.pytorch import internals


def carry_over(module: torch.fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="get_attr"):
        value: object = functools.reduce(getattr, node.target.split("."), module)
        if type(value) is torch.Tensor and value.device.type == "rgpu":
            with module.graph.inserting_before(node):
                call = module.graph.call_function(_in_each_session(value, node.name))
            call.meta = node.meta
            node.replace_all_uses_with(call)
            module.graph.erase_node(node)
    module.recompile()


def _in_each_session(tensor: torch.Tensor, name: str) -> Callable[[], torch.Tensor]:
    with internals.unset_fake_temporarily(), internals.without_modes():
        on_host, device, owner = tensor.cpu(), tensor.device, session.current()

    def constant() -> torch.Tensor:
        nonlocal tensor, owner
        if owner is not (now := session.current()):
            tensor, owner = on_host.to(device), now
        return tensor

    constant.__name__ = constant.__qualname__ = f"get{name}"  # FX goes by a function's name.
    return constant
