"""Capture real CUDA graphs, so that a failure leaves the session as it was."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.server.backends.attention_seeds import move_seeds_as_needed

_MUST_REGISTER = torch.__version__ < "2.14"  # Later releases register a generator as it draws.


class GraphMaker:
    """There is one for each device that has captured."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._spoiled: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may point at these.
        self._idle_bytes, self._counted_graphs = 0, 0
        move_seeds_as_needed()
        # cuBLAS makes its handles, and a workspace for each stream, at their first use.
        with torch.cuda.stream(self._stream):
            square = torch.zeros(8, 8, device=device)
            torch.addmm(square[0], square @ square, square)

    def capture(
        self, run: Callable[[], None], generators: Sequence[torch.Generator], shares_with: Any
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        pool = shares_with.pool() if shares_with else torch.cuda.graph_pool_handle()
        default = torch.cuda.default_generators[self._device.index]
        others = [g for g in generators if g.device == self._device and g is not default]
        generators = [default, *others]
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # Nothing can be given back during a capture.
        with torch.cuda.stream(self._stream), warnings.catch_warnings(action="ignore"):
            for generator in others if _MUST_REGISTER else ():
                graph.register_generator_state(generator)
            graph.capture_begin(pool)
            try:
                for generator in generators:
                    generator.get_state()  # Newer releases set it up here, which synchronizes.
                with _refusing_to_synchronize():
                    run()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._end(graph, pool, generators)
                raise
            self._end(graph, pool, generators)
        torch.cuda.synchronize(self._device)
        self._graphs.add(graph)
        self._counted_graphs = -1
        return graph

    def _end(
        self, graph: torch.cuda.CUDAGraph, pool: Any, generators: Sequence[torch.Generator]
    ) -> None:
        """When CUDA has given up on a capture, PyTorch leaves it open in several places."""
        try:
            graph.capture_end()
        except RuntimeError:
            self._spoiled.append(graph)
            with contextlib.suppress(RuntimeError):  # Newer releases have done this.
                internals.end_allocating_to_pool(self._device.index, pool)
            internals.release_pool(self._device.index, pool)
            for generator in generators:
                generator.graphsafe_set_state(generator.clone_state())
            raise

    def idle_bytes(self) -> int:
        """Return what living graphs keep for their own use. It counts as free, and is not."""
        if self._counted_graphs != len(self._graphs):
            self._counted_graphs = len(self._graphs)
            pools = {tuple(graph.pool()) for graph in self._graphs}
            self._idle_bytes = sum(
                segment["total_size"] - segment["allocated_size"]
                for segment in torch.cuda.memory_snapshot()
                if tuple(segment["segment_pool_id"]) in pools
            )
        return self._idle_bytes


@contextlib.contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """PyTorch then raises before it makes the call that would spoil the capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
