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
from outboard.device.api import cuda_graphs
from outboard.device.compiling.symbols import Symbols
from outboard.device.core import core
from outboard.device.session import stats
from outboard.wire import graphs, messages, plans

MAX_REMEMBERED_SIZES = 1024
_COMPILED_PLANS = 2  # The server compiles for the first sizes, and again for those that then vary.

_numbers = itertools.count()
_living: "weakref.WeakValueDictionary[int, Segment]" = weakref.WeakValueDictionary()
_defined: set[int] = set()  # In this session.
session.on_connect.append(lambda _: _defined.clear())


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
            cuda_graphs.needed_by_open_capture.append(self)
        elif self.may_compile:
            self.may_compile = False
            _hear_of_compiling()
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
    if segment.number not in _defined:
        session.send(messages.DefineGraph(segment.number, segment.graph))
        _defined.add(segment.number)
    segment.plans += 1
    segment.may_compile = segment.graph.how.compiler != "eager" and segment.plans <= _COMPILED_PLANS
    first_note = sum(result.order is not None for result in segment.graph.results)
    outputs = plans.Tensors(segment.layouts_for(integers.value))
    return msgspec.structs.replace(operation, first_note=first_note), (outputs,)


def _drop(number: int) -> None:
    _defined.discard(number)
    core.drop_graph(number)


def _hear_of_compiling() -> None:
    report = session.request(messages.ReportCompiling())
    assert isinstance(report, messages.Compiling)
    stats.note_compiling(report.seconds)
    if report.problem:
        warnings.warn(
            "The server runs a graph uncompiled, because Inductor failed there. It needs a C and "
            f"C++ compiler on the server. {report.problem}",
            stacklevel=1,
        )
