"""Split a traced graph into segments for the server, and a small graph that calls them here.

Usually there is one segment. What the server cannot run in it, such as work on CPU tensors, stays
here as ordinary calls. So do views among the results, which must alias what they were traced to.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from outboard.device.compiling import flex, nodes
from outboard.device.compiling.packing import pack
from outboard.device.compiling.segments import MAX_REMEMBERED_SIZES
from outboard.device.compiling.symbols import Symbols, formula_of
from outboard.wire.graphs import CompileOptions

aten = torch.ops.aten


def split(module: GraphModule, compile_options: CompileOptions) -> Callable[..., Any]:
    graph = module.graph
    symbols = Symbols([nodes.example_of(node) for node in graph.find_nodes(op="placeholder")])
    # Tracing leaves one kind of mutation, the final copy into an input, unless the program changes
    # an input's layout. That, and sizes that depend on data, need one operation at a time.
    for node in graph.nodes:
        is_irregular = nodes.mutates(node) and node.target is not aten.copy_.default
        if is_irregular or not symbols.decide(nodes.example_of(node)):
            return module.forward
    flex.mark(module)
    return _Splitter(symbols, compile_options).split(module)


class _Splitter:
    def __init__(self, symbols: Symbols, compile_options: CompileOptions) -> None:
        self._symbols, self._compile_options = symbols, compile_options
        self._graph = torch.fx.Graph()
        self._here: dict[Node, Any] = {}  # What each traced node is in our graph.
        self._members: dict[Node, None] = {}  # Of the segment that is still open.
        self._device: torch.device | None = None
        self._sizes: Any = ()  # The node that has the symbols' values, if there are any.

    def split(self, module: GraphModule) -> Callable[..., Any]:
        placeholders = module.graph.find_nodes(op="placeholder")
        self._here = {node: self._graph.placeholder(node.name) for node in placeholders}
        if positions := self._symbols.positions:
            self._sizes = self._call(
                self._symbols.read, *(self._here[placeholders[n]] for n in positions)
            )
        for node in module.graph.nodes:
            if node in self._here or node in self._members or _is_made_on_demand(node):
                continue
            if device := nodes.device_for(node):
                is_alone = nodes.FLEX in node.meta  # The server compiles that in its own way.
                if device != self._device or is_alone:
                    self._close()
                self._device = device
                self._add(node)
                if is_alone:
                    self._close()
                continue
            # Work that does not need the open segment goes before it, and so does not cut it.
            if node.op == "output" or nodes.mutates(node) or self._needs_segment(node):
                self._close()
            self._here[node] = self._graph.node_copy(node, self._fetch)
        return GraphModule(module, self._graph).forward

    def _add(self, node: Node) -> None:
        self._members[node] = None
        for user in node.users:
            if nodes.is_pick(user) and not nodes.is_number(user):
                self._add(user)

    def _needs_segment(self, node: Node) -> bool:
        return any(
            source in self._members or (nodes.is_view(source) and self._needs_segment(source))
            for source in node.all_input_nodes
        )

    def _close(self) -> None:
        members, self._members = self._members, {}
        if not members:
            return
        segment, inputs, written, results = pack(members, self._symbols, self._compile_options)
        anchor = functools.partial(torch.empty, 0, device=self._device)
        operands = [self._call(anchor) if node is None else self._fetch(node) for node in inputs]
        returned = self._call(segment.run, self._sizes, operands, [*map(self._fetch, written)])
        for node in members:
            self._here[node] = self._fetch(nodes.source_of(node)) if nodes.mutates(node) else None
        for index, node in enumerate(results):
            self._here[node] = self._graph.call_function(operator.getitem, (returned, index))

    def _fetch(self, node: Node) -> Any:
        if node not in self._here:
            if nodes.is_number(node):
                self._here[node] = self._number(formula_of(nodes.example_of(node)))
            else:
                self._here[node] = self._graph.node_copy(node, self._fetch)
        return self._here[node]

    def _number(self, formula: Any) -> Any:
        if isinstance(formula, int | float):
            return formula
        evaluate = functools.partial(self._symbols.evaluate, formula)
        return self._call(functools.lru_cache(MAX_REMEMBERED_SIZES)(evaluate), self._sizes)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        def call(*values: Any) -> Any:  # FX takes only a plain function, and goes by its name.
            return function(*values)

        call.__name__ = call.__qualname__ = f"call_{len(self._graph.nodes)}"
        return self._graph.call_function(call, arguments)


def _is_made_on_demand(node: Node) -> bool:
    return node.op == "call_function" and (nodes.is_number(node) or nodes.is_view(node))
