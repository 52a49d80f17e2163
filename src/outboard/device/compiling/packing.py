"""Pack a run of a graph's nodes into a segment."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from outboard.device.compiling import nodes
from outboard.device.compiling.segments import Segment, Shape
from outboard.device.compiling.symbols import Symbols, formula_of
from outboard.device.planning.encode_call import describe_call
from outboard.pytorch.layouts import DTYPE_NUMBERS, hint_of
from outboard.wire import graphs, plans


class Packed(NamedTuple):
    segment: Segment
    inputs: list[Node | None]  # None stands for any tensor on the segment's device.
    written: list[Node]
    results: list[Node]


def pack(
    members: dict[Node, None], symbols: Symbols, compile_options: graphs.CompileOptions
) -> Packed:
    steps: dict[Node, None] = {}  # The members, with the views that they need, in order.
    outside: dict[Node, None] = {}

    def include(node: Node) -> None:
        if node in steps:
            return
        if nodes.is_number(node) or not (node in members or nodes.is_view(node)):
            outside[node] = None
            return
        for source in node.all_input_nodes:
            include(source)
        steps[node] = None

    for member in members:
        include(member)
    written = list({nodes.source_of(node): None for node in members if nodes.mutates(node)})
    tensors = [node for node in outside if not nodes.is_number(node) and node not in written]
    is_anchored = written or any(not nodes.example_of(node).is_cpu for node in tensors)
    inputs: list[Node | None] = [*tensors, *(() if is_anchored else (None,))]
    numbers = [node for node in outside if nodes.is_number(node)]
    integers = [n for n in numbers if type(nodes.example_of(n)) is torch.SymInt]
    reals = [n for n in numbers if type(nodes.example_of(n)) is torch.SymFloat]
    parameters = [*inputs, *written, *[None] * len(symbols.positions), *integers, *reals]
    values: dict[Any, Any] = {node: graphs.Plain(nodes.example_of(node)) for node in numbers}
    values |= {node: graphs.Ref(n) for n, node in enumerate([*parameters, *steps])}

    results = sorted(_needed_outside(members), key=nodes.is_auxiliary)
    shapes, orders = zip(*map(_shape_of, results), strict=True) if results else ((), ())
    graph = graphs.Graph(
        len(parameters),
        tuple(_describe(node, values) for node in steps),
        tuple(
            graphs.Result(values[node], None if nodes.is_auxiliary(node) else order)
            for node, order in zip(results, orders, strict=True)
        ),
        compile_options,
    )
    whole, real = ([formula_of(nodes.example_of(n)) for n in part] for part in (integers, reals))
    return Packed(Segment(graph, symbols, whole, real, shapes), inputs, written, results)


def _describe(node: Node, values: dict[Any, Any]) -> Any:
    if nodes.is_pick(node):
        return graphs.Pick(values[nodes.source_of(node)], node.args[1])  # type: ignore[arg-type]
    if nodes.FLEX in node.meta:
        return node.meta[nodes.FLEX][0].describe(node, values.__getitem__)
    return describe_call(node.target, node.args, node.kwargs, values.__getitem__)


def _needed_outside(members: dict[Node, None]) -> Iterator[Node]:
    def escapes(node: Node) -> bool:
        users = (user for user in node.users if user not in members and not nodes.is_number(user))
        return any(not nodes.is_view(user) or escapes(user) for user in users)

    for node in members:
        if torch.is_tensor(nodes.example_of(node)) and not nodes.mutates(node) and escapes(node):
            yield node


def _shape_of(node: Node) -> tuple[Shape, tuple[int, ...]]:
    """Return a result's layout, made dense, and the order of its dimensions."""
    example = nodes.example_of(node)
    dtype = DTYPE_NUMBERS[example.dtype]
    sizes, strides = ([formula_of(n) for n in part] for part in (example.shape, example.stride()))
    now = plans.Layout(
        dtype, tuple(map(hint_of, example.shape)), tuple(map(hint_of, example.stride()))
    )
    order = sorted(range(len(sizes)), key=lambda dim: -now.strides[dim])
    if not now.is_dense:
        step = 1
        for dim in reversed(order):
            strides[dim], step = step, step * sizes[dim]
    return Shape(dtype, sizes, strides), tuple(order)
