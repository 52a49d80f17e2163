"""A session's compiled graphs.

The client traced them on fake tensors, whose strides are not always the device's. So each is
traced again here, on the real ones, and its results are given the strides that the client expects.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPES, layout_of
from outboard.server.backends.base import Backend
from outboard.server.commands import torch_settings
from outboard.server.operations.compiled_captures import CapturedResults, CompiledCapture
from outboard.server.operations.decode_call import device_among
from outboard.server.operations.rebuilding import rebuild
from outboard.wire import graphs, messages, plans

MAX_PROBLEM_CHARS = 500
MAX_CAPTURED_SHAPES = 8  # For each graph. Each has memory of its own.


class CompiledCall(plans.Record, frozen=True):
    """A call at which a graph was compiled."""

    tensors: list[tuple[plans.Layout, int, int | None] | None]  # With its offset and device.
    numbers: list[Any]
    settings: messages.Configure | None


class SavedGraph(plans.Record, frozen=True):
    graph: graphs.Graph
    compiled_at: list[CompiledCall]


class _Rehearsed(Exception):
    """Stops a call once its graph is compiled."""


class Graphs:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._captures: dict[int, dict[bytes, CompiledCapture]] = {}  # By number, then by shapes.
        self._captured_results: CapturedResults = weakref.WeakSet()
        self._defined: dict[int, graphs.Graph] = {}
        self._compiled_at: dict[int, list[CompiledCall]] = {}
        self._is_rehearsing = False
        self._runners: dict[int, Callable[..., Any]] = {}
        self._seconds, self._problem, self._has_compiled = 0.0, "", False

    def define(self, number: int, graph: graphs.Graph) -> None:
        self.drop(number)
        self._defined[number] = graph

    def drop(self, number: int) -> None:
        self._defined.pop(number, None)
        self._runners.pop(number, None)
        self._compiled_at.pop(number, None)
        self._captures.pop(number, None)

    def save(self) -> tuple[dict[int, SavedGraph], float]:
        return {
            number: SavedGraph(graph, self._compiled_at.get(number, []))
            for number, graph in self._defined.items()
        }, self._seconds

    def restore(self, saved: dict[int, SavedGraph], seconds: float) -> None:
        """Each is compiled again at its next call."""
        self._seconds = seconds
        for number, each in saved.items():
            self._defined[number], self._compiled_at[number] = each.graph, each.compiled_at

    def report(self) -> messages.Compiling:
        problem, self._problem = self._problem, ""
        return messages.Compiling(self._seconds, problem)

    def kernel_for(self, operation: plans.Operation) -> Callable[..., Any]:
        shapes = messages.encode(operation)

        def run(number: int, inputs: Any, written: Any, integers: Any, reals: Any) -> Any:
            def call(*tensors: Any) -> Any:
                return self._run(number, tensors, [*integers, *reals])

            if not self._defined[number].options.captures or self._backend.is_capturing:
                return call(*inputs, *written)
            capture = self._capture_for(number, shapes, operation.device)
            return capture.run(call, [*inputs, *written], len(inputs))

        return run

    def _capture_for(self, number: int, shapes: bytes, index: int) -> CompiledCapture:
        captures = self._captures.setdefault(number, {})  # The one used longest ago is first.
        capture = captures.pop(shapes, None)
        captures[shapes] = capture or CompiledCapture(self._backend, index, self._captured_results)
        if len(captures) > MAX_CAPTURED_SHAPES:
            del captures[next(iter(captures))]
        return captures[shapes]

    def _run(self, number: int, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        started = time.perf_counter()
        if number not in self._runners:
            graph = self._defined[number]
            function = rebuild(graph, device_among(tensors), self._compile_flex)
            has_flex = any(isinstance(node, graphs.Flex) for node in graph.nodes)
            if graph.options.compiler != "eager" and not has_flex:
                function = self._compile(function, graph.options.compiler == "max-autotune")
                self._rehearse(function, self._compiled_at.get(number, []))
            self._runners[number], started = function, time.perf_counter()
        results = self._runners[number](*tensors, *numbers)
        if self._has_compiled:
            self._has_compiled = False
            self._seconds += time.perf_counter() - started
            calls = self._compiled_at.setdefault(number, [])
            if (call := self._describe(tensors, numbers)) not in calls:
                calls.append(call)
        return results

    def _describe(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> CompiledCall:
        index_of = {device: n for n, device in enumerate(self._backend.devices)}.get
        described = [
            None if t is None else (layout_of(t), t.storage_offset(), index_of(t.device))
            for t in tensors
        ]
        return CompiledCall(described, list(numbers), torch_settings.followed())

    def _rehearse(self, function: Callable[..., Any], calls: list[CompiledCall]) -> None:
        """Compile a restored graph for the same calls as before, and run none of them.

        Which sizes and numbers a kernel takes as fixed depends on those, and so do its last bits.
        """

        def example(layout: plans.Layout, offset: int, index: int | None) -> torch.Tensor:
            device = "cpu" if index is None else self._backend.device(index)
            flat = torch.empty(offset + layout.span, dtype=DTYPES[layout.dtype], device=device)
            return flat.as_strided(layout.sizes, layout.strides, offset)

        started, settings = time.perf_counter(), torch_settings.followed()
        self._is_rehearsing = True
        try:
            for call in calls if len(calls) > 1 else ():
                torch_settings.follow(call.settings)
                with contextlib.suppress(_Rehearsed, torch.OutOfMemoryError):
                    function(*(each and example(*each) for each in call.tensors), *call.numbers)
        finally:
            self._is_rehearsing = False
            self._seconds += (time.perf_counter() - started) * self._has_compiled
            self._has_compiled = False
            torch_settings.follow(settings)

    def _compile_flex(
        self, attend: Callable[..., Any], options: graphs.CompileOptions, device: torch.device
    ) -> Callable[..., Any]:
        """Inductor has no backward for it on a CPU. Without Inductor, it keeps all the scores."""
        plain = torch.compile(attend, backend="eager", fullgraph=True)
        if options.compiler == "eager" or device.type == "cpu":
            return plain
        return self._compile(attend, options.compiler == "max-autotune", plain)

    def _compile(
        self, source: Callable[..., Any], autotunes: bool, uncompiled: Any = None
    ) -> Callable[..., Any]:
        """Dynamo compiles the first shapes alone, and then once more for the sizes that vary."""

        def inductor(module: torch.fx.GraphModule, examples: Any) -> Any:
            self._has_compiled = True
            # Never with Inductor's CUDA graphs, whose results are overwritten by the next call.
            mode = "max-autotune-no-cudagraphs" if autotunes else "default"
            compiled = internals.inductor_compile(
                module, examples, dict(internals.list_mode_options(mode))
            )

            def unless_rehearsing(*arguments: Any) -> Any:
                if self._is_rehearsing:
                    raise _Rehearsed
                return compiled(*arguments)

            return unless_rehearsing if self._is_rehearsing else compiled

        plain: Callable[..., Any] = uncompiled or source
        function: Callable[..., Any] = torch.compile(source, backend=inductor)

        def run(*arguments: Any) -> Any:
            nonlocal function
            if self._is_rehearsing and function is plain:
                return None
            if self._backend.is_capturing:  # Compiling would spoil the capture.
                with torch.compiler.set_stance("eager_on_recompile"):
                    return function(*arguments)
            try:
                return function(*arguments)
            except internals.TorchDynamoException as error:  # Nothing of the graph has run yet.
                function = plain
                self._problem = str(error).strip().partition("\n\n")[0][:MAX_PROBLEM_CHARS]
            return None if self._is_rehearsing else plain(*arguments)

        return run
