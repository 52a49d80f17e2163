"""Where each node of a traced graph can run."""

import operator
from typing import Any, cast

import torch
from torch.fx import Node

from outboard.device import session
from outboard.device.compiling.symbols import SYMBOLIC
from outboard.device.core import core
from outboard.device.planning.encode_call import Unsendable, describe_call
from outboard.device.planning.traits import traits_of
from outboard.pytorch import internals
from outboard.wire import graphs

aten = torch.ops.aten
FLEX = "outboard_flex"  # In the notes of a call of flex attention: its description and device.
# These go by strides, which inside a segment are the server's choice and not those traced.
_BY_STRIDES = ("as_strided", "_reshape_alias")


def example_of(node: Node) -> Any:
    if is_pick(node) and "val" not in node.meta:
        source, index = node.args
        return (example_of(source) or {index: None})[index]  # type: ignore[arg-type]
    return node.meta.get("val")


def op_of(node: Node) -> Any:
    return node.target if isinstance(node.target, internals.OpOverload) else None


def source_of(node: Node) -> Node:
    return node.all_input_nodes[0]


def is_pick(node: Node) -> bool:
    return node.target is operator.getitem


def is_number(node: Node) -> bool:
    return isinstance(example_of(node), (int, float, *SYMBOLIC))


def mutates(node: Node) -> bool:
    return bool((op := op_of(node)) and op._schema.is_mutable)


def is_view(node: Node) -> bool:
    """A view of a device tensor costs nothing, so it is made on each side that needs it."""
    if is_pick(node):
        return is_view(source_of(node))
    op = op_of(node)
    return bool(op and (op.is_view or op is aten._unsafe_view.default) and device_for(node))


def is_auxiliary(node: Node) -> bool:
    op = op_of(source_of(node)) if is_pick(node) else None
    first = op and traits_of(op.name()).first_auxiliary
    return bool(first and cast(int, node.args[1]) >= first)


def device_for(node: Node) -> torch.device | None:
    """Return the one device on which the server could run this node, if there is one."""
    if FLEX in node.meta:
        return cast(torch.device, node.meta[FLEX][1])
    op = op_of(node)
    if not op or not _is_offered(op) or any(word in op.name() for word in _BY_STRIDES):
        return None
    if mutates(node) and source_of(node).op != "placeholder":
        return None
    inputs = [example_of(source) for source in node.all_input_nodes]
    if not all(
        isinstance(v, (torch.Tensor, int, float, torch.SymInt, torch.SymFloat)) for v in inputs
    ):
        return None
    tensors = [value for value in inputs if torch.is_tensor(value) and not _is_host_scalar(value)]
    tensors += filter(torch.is_tensor, internals.tree_leaves(example_of(node)))
    devices = {tensor.device for tensor in tensors}
    named = [
        v for v in internals.tree_leaves((node.args, node.kwargs)) if isinstance(v, torch.device)
    ]
    if {core.translate(device).type for device in (*devices, *named)} != {"rgpu"} or len(
        devices
    ) != 1:
        return None
    if any(tensor.layout != torch.strided for tensor in tensors):
        return None
    try:
        describe_call(op, node.args, node.kwargs, lambda _: graphs.Ref(0))
    except Unsendable:
        return None
    return devices.pop()


def _is_host_scalar(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dim() == 0


def _is_offered(op: Any) -> bool:
    if op.namespace in ("aten", "prims", *graphs.KNOWN_LIBRARIES):
        return True
    opened = session.if_open()
    return bool(opened and op.name() in opened.device.imported)
