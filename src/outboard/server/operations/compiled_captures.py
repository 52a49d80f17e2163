"""`torch.compile(mode="reduce-overhead")`: capture a compiled graph, once its calls repeat.

PyTorch's own version overwrites a call's results at the next call. Here every result stays right
for as long as the client holds it: one that is seen to outlive a call is copied from then on.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from outboard.pytorch import internals
from outboard.pytorch.layouts import layout_of
from outboard.server.backends.base import Backend

WARM_UP_CALLS = 2
MAX_ATTEMPTS = 6  # Each change in what moves or is held costs a new capture.

Tensors = Sequence[Any]  # An attention kernel's extra outputs may be None.
# The storages of all captured results. A backward graph reads those of its forward in place.
CapturedResults = weakref.WeakSet[torch.UntypedStorage]


class CompiledCapture:
    """There is one for each set of shapes that a graph is called with."""

    def __init__(self, backend: Backend, index: int, captured_results: CapturedResults) -> None:
        self._backend, self._index, self._captured_results = backend, index, captured_results
        self._moving: set[int] = set()  # The inputs that must be copied to where the graph reads.
        self._held: set[int] = set()  # The results that must be copied from where it writes.
        self._attempts = self._calls = 0
        self._last_inputs: list[Any] = []
        self._last_results: list[StorageWeakRef | None] = []
        self._replay: _Replay | None = None

    def run(self, function: Callable[..., Tensors], inputs: Tensors, first_written: int) -> Tensors:
        if self._replay:
            moved, held = self._replay.moved(inputs), self._replay.held()
            if not moved and not held:
                return self._replay.run(function, inputs)
            self._moving |= {n for n in moved if not self._is_captured_result(inputs[n])}
            self._held |= held
            self._replay, self._calls, self._last_results = None, 0, []
        if self._attempts >= MAX_ATTEMPTS:
            return function(*inputs)
        self._held |= {n for n, ref in enumerate(self._last_results) if ref and not ref.expired()}
        places, before = list(map(_place_of, inputs)), self._last_inputs
        self._last_inputs, self._calls = places, self._calls + 1
        if self._calls > WARM_UP_CALLS and self._are_on_the_device(inputs):
            moving = self._moving | {
                n
                for n, tensor in enumerate(inputs)
                if places[n] != before[n] and not self._is_captured_result(tensor)
            }
            if all(n < first_written for n in moving) and self._capture(function, inputs, moving):
                assert self._replay
                return self._replay.first_results(function, inputs)
        results = function(*inputs)
        self._last_results = [None if t is None else _weakly(t) for t in results]
        return results

    def _is_captured_result(self, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and tensor.untyped_storage() in self._captured_results

    def _are_on_the_device(self, inputs: Tensors) -> bool:
        """A graph would freeze the value of one on the host."""
        device = self._backend.device(self._index)
        return all(tensor is None or tensor.device == device for tensor in inputs)

    def _capture(self, function: Callable[..., Tensors], inputs: Tensors, moving: set[int]) -> bool:
        self._attempts += 1
        try:
            self._replay = _Replay(self._backend, self._index, function, inputs, moving, self._held)
        except RuntimeError:  # The graph synchronizes, or does not fit. Run it uncaptured.
            self._attempts = MAX_ATTEMPTS
            return False
        self._captured_results.update(storage for _, storage, _, _ in self._replay.lent)
        return True


class _Replay:
    def __init__(
        self,
        backend: Backend,
        index: int,
        function: Callable[..., Tensors],
        inputs: Tensors,
        moving: set[int],
        held: set[int],
    ) -> None:
        self._copied = frozenset(held)
        self._buffers = {n: _buffer_like(inputs[n]) for n in moving if inputs[n] is not None}
        self._addresses = {
            n: None if tensor is None else tensor.data_ptr()
            for n, tensor in enumerate(inputs)
            if n not in self._buffers
        }
        self._results: list[Any] = []
        self._graph = backend.capture(
            index, lambda: self._results.extend(function(*self._with_buffers(inputs))), (), None
        )
        if not self._graph:
            self._fill_buffers(inputs)
            self._results.extend(function(*self._with_buffers(inputs)))
        storages = [
            (n, tensor.untyped_storage())
            for n, tensor in enumerate(self._results)
            if tensor is not None and n not in held
        ]
        self.lent = [(n, storage, storage.data_ptr(), _users(storage)) for n, storage in storages]

    def moved(self, inputs: Tensors) -> set[int]:
        return {
            n
            for n, address in self._addresses.items()
            if address != (None if inputs[n] is None else inputs[n].data_ptr())
        } | {
            n
            for n, buffer in self._buffers.items()
            if inputs[n] is None or _form_of(inputs[n]) != _form_of(buffer)
        }

    def held(self) -> set[int]:
        """Return the results of the last call that the client still has, or has resized."""
        return {
            n
            for n, storage, address, users in self.lent
            if _users(storage) != users or storage.data_ptr() != address
        }

    def first_results(self, function: Callable[..., Tensors], inputs: Tensors) -> Tensors:
        return self.run(function, inputs) if self._graph else self._lend()

    def run(self, function: Callable[..., Tensors], inputs: Tensors) -> Tensors:
        self._fill_buffers(inputs)
        if self._graph:
            self._graph.replay()
        else:  # A CPU has no graphs. It writes to the same places, so that tests see what one does.
            for kept, made in zip(
                self._results, function(*self._with_buffers(inputs)), strict=True
            ):
                if kept is not None:
                    kept.copy_(made)
        return self._lend()

    def _with_buffers(self, inputs: Tensors) -> list[Any]:
        return [self._buffers.get(n, tensor) for n, tensor in enumerate(inputs)]

    def _fill_buffers(self, inputs: Tensors) -> None:
        for n, buffer in self._buffers.items():
            if buffer.is_contiguous():
                buffer.copy_(inputs[n])
            else:
                _span(buffer).copy_(_span(inputs[n]))

    def _lend(self) -> Tensors:
        return [
            None if tensor is None else tensor.clone() if n in self._copied else tensor.detach()
            for n, tensor in enumerate(self._results)
        ]


def _weakly(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _place_of(tensor: torch.Tensor | None) -> Any:
    """An address alone would not do: the allocator often gives a new batch the last one's."""
    return None if tensor is None else (_weakly(tensor), tensor.data_ptr())


def _form_of(tensor: torch.Tensor) -> Any:
    return tensor.device, tensor.shape, tensor.stride()


def _users(storage: torch.UntypedStorage) -> int:
    return int(internals.storage_use_count(storage._cdata))


def _buffer_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All from its first element to its last, which can be written even if it is expanded."""
    return tensor.as_strided((layout_of(tensor).span,), (1,))
