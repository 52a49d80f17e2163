"""Flex attention. In a compiled graph it is one node, whose kernel the server generates.

Elsewhere PyTorch works it out in plain operations, as it does on a GPU.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from outboard.device.compiling import nodes
from outboard.device.planning.encode_call import Unsendable, describe_call, describe_value
from outboard.imports import when_imported
from outboard.pytorch import internals, patching
from outboard.wire import graphs

_UNCOMPILED = graphs.CompileOptions("eager", False)
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Flex:
    """It is noted on a node, whose arguments then are `graphs.Flex`'s arguments and gradients."""

    score: graphs.Graph
    mask: graphs.Graph
    options: dict[str, Any]
    wanted: tuple[bool, ...]

    def describe(self, node: Node, refer: Callable[[Any], graphs.Value]) -> graphs.Flex:
        parts: Any = [None if a is None else describe_value(a, refer, "flex") for a in node.args]
        return graphs.Flex(self.score, self.mask, self.options, parts[0], parts[1], self.wanted)


def mark(module: GraphModule) -> None:
    """Note each call that the server can take whole."""
    for node in module.graph.nodes:
        if node.target in (internals.flex_forward, internals.flex_backward) and not node.kwargs:
            with contextlib.suppress(Unsendable):
                _mark(module, node)


def _mark(module: GraphModule, node: Node) -> None:
    given: Any = node.args
    is_backward = node.target is internals.flex_backward
    score, (*parts, mask), scale, options, for_score, for_mask = (
        (given[7], *given[9:]) if is_backward else given[3:]
    )
    device = nodes.example_of(given[0]).device
    if device.type != "rgpu" or not all(isinstance(value, _PLAIN) for value in options.values()):
        return
    arguments = (*given[:3], parts, scale, for_score, for_mask)
    describe_value(arguments, lambda _: graphs.Ref(0), "flex")
    wanted = tuple(each is not None for each in nodes.example_of(node)[3]) if is_backward else ()
    score, mask = (_describe(getattr(module, each.target)) for each in (score, mask))
    node.meta[nodes.FLEX] = Flex(score, mask, dict(options), wanted), device
    node.args = arguments, given[5:7] if is_backward else None


def _describe(function: GraphModule) -> graphs.Graph:
    *members, output = function.graph.nodes
    members.sort(key=lambda node: node.op != "placeholder")
    values = {node: graphs.Ref(number) for number, node in enumerate(members)}
    steps = [node for node in members if node.op != "placeholder"]
    (result,) = internals.tree_leaves(output.args)
    if not isinstance(result, Node) or not all(map(nodes.op_of, steps)):
        raise Unsendable
    calls = (describe_call(n.target, n.args, n.kwargs, values.__getitem__) for n in steps)
    results = (graphs.Result(values[result], None),)
    return graphs.Graph(len(members) - len(steps), tuple(calls), results, _UNCOMPILED)


def _install() -> None:
    target = "torch.nn.attention.flex_attention:_validate_device"
    validate, autocast = (
        patching.original(target),
        internals.parse_dispatch_key("AutocastPrivateUse1"),
    )

    def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "rgpu":
            validate(query, key, value)

    def under_autocast(*given: Any, **named: Any) -> Any:
        lower = torch.get_autocast_dtype("rgpu")
        cast = [each if each.dtype == torch.float64 else each.to(lower) for each in given[:3]]
        with internals.excluding_keys(internals.DispatchKeySet(autocast)):
            return internals.flex_forward(*cast, *given[3:], **named)

    patching.put(target, validate_others)
    internals.flex_forward.py_impl(autocast)(under_autocast)
    internals.flex_backward.fallthrough(autocast)


def install() -> None:
    when_imported("torch.nn.attention.flex_attention", _install)
