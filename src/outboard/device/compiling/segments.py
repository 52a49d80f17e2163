"""A part of a graph that runs on the server, as one message."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from outboard.device import session
from outboard.device.compiling.symbols import Symbols
from outboard.device.core import core
from outboard.wire import graphs, messages, plans

MAX_REMEMBERED_SIZES = 1024
_COMPILED_PLANS = 2  # The server compiles for the first sizes, and again for those that then vary.

_numbers = itertools.count()
_living: "weakref.WeakValueDictionary[int, Segment]" = weakref.WeakValueDictionary()


class Shape(NamedTuple):
    """The layout of a result, in formulas."""

    dtype: int
    sizes: Sequence[Any]
    strides: Sequence[Any]


class Segment:
    def __init__(
        self,
        graph: graphs.Graph,
        symbols: Symbols,
        integers: Sequence[Any],
        reals: Sequence[Any],
        shapes: Sequence[Shape],
    ) -> None:
        """The graph's numbers are the symbols, then these formulas for integers, then for reals."""
        self.number, self.graph, self._symbols, self._shapes = (
            next(_numbers),
            graph,
            symbols,
            shapes,
        )
        self.may_compile, self.plans = False, 0
        self._operation = torch.ops.outboard.graph.default._op

        @functools.lru_cache(MAX_REMEMBERED_SIZES)
        def numbers_for(values: tuple[int, ...]) -> tuple[list[int], list[float]]:
            whole, real = (
                [symbols.evaluate(f, values) for f in part] for part in (integers, reals)
            )
            return [*values, *whole], real

        self._numbers_for = numbers_for
        _living[self.number] = self
        weakref.finalize(self, _drop, self.number).atexit = False

    def run(self, values: tuple[int, ...], inputs: Any, written: Any) -> Any:
        results = self._operation(self.number, inputs, written, *self._numbers_for(values))
        if core.is_capturing():
            session.current().needed_by_capture.append(self)
        elif self.may_compile:
            self.may_compile = False
            _fetch_compile_report()
        return results

    def layouts_for(self, values: Sequence[int]) -> tuple[plans.Layout, ...]:
        evaluate = functools.cache(lambda formula: self._symbols.evaluate(formula, values))
        return tuple(
            plans.Layout(dtype, tuple(map(evaluate, sizes)), tuple(map(evaluate, strides)))
            for dtype, sizes, strides in self._shapes
        )


def plan(operation: plans.Operation) -> tuple[plans.Operation, tuple[plans.Output, ...]]:
    """Complete a call and predict its outputs. Send the graph if the server lacks it."""
    number, _, _, integers, _ = operation.arguments
    assert isinstance(number, plans.Constant) and isinstance(integers, plans.Constant)
    segment = _living[number.value]
    defined = session.current().server.defined_graphs
    if segment.number not in defined:
        session.send(messages.DefineGraph(segment.number, segment.graph))
        defined.add(segment.number)
    segment.plans += 1
    segment.may_compile = (
        segment.graph.options.compiler != "eager" and segment.plans <= _COMPILED_PLANS
    )
    first_auxiliary = sum(result.order is not None for result in segment.graph.results)
    outputs = plans.Tensors(segment.layouts_for(integers.value))
    return msgspec.structs.replace(operation, first_auxiliary=first_auxiliary), (outputs,)


def _drop(number: int) -> None:
    if opened := session.if_open():
        opened.server.defined_graphs.discard(number)
    core.drop_graph(number)


def _fetch_compile_report() -> None:
    report = session.request(messages.ReportCompiling())
    assert isinstance(report, messages.Compiling)
    session.current().server.compile_seconds = report.seconds
    if report.problem:
        warnings.warn(
            "The server runs a graph uncompiled, because Inductor failed there. It needs a C and "
            f"C++ compiler on the server. {report.problem}",
            stacklevel=1,
        )
