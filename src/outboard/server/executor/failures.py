"""Contain a failure, so that it never ends in a value.

A failure poisons what its command would have written, and whatever is later computed from that. The
client is told of each first failure once, and the session goes on. The model's state is spared: see
holding.py.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from outboard.errors import ProtocolError
from outboard.server.backends.base import Backend, DeviceBroken
from outboard.server.commands.replies import Replies
from outboard.server.executor.calls import tensor_operands
from outboard.server.executor.holding import Hold, is_spared, state_changed_by
from outboard.server.executor.plan import Plan
from outboard.server.groups.membership import Groups
from outboard.server.memory.layouts import Mispredicted
from outboard.server.memory.storages import Poisoned, Storages, Views
from outboard.wire import messages, plans
from outboard.wire.frames import Kind
from outboard.wire.messages import Failure
from outboard.wire.own_operations import COLLECTIVE, UNGUARDED

MAX_ERROR_CHARS = 4000
_USUAL_TYPES = (
    *(torch.OutOfMemoryError, torch.linalg.LinAlgError, torch.AcceleratorError),
    *(NotImplementedError, IndexError, TypeError, ValueError),
)


class Failures:
    def __init__(
        self, backend: Backend, storages: Storages, replies: Replies, groups: Groups
    ) -> None:
        self._groups = groups
        self._backend, self._storages, self._replies = backend, storages, replies
        self.hold = Hold(lambda skipped: replies.send(Kind.FAILURE, messages.encode(skipped)))

    def poison_results(self, plan: Plan, entry: list[Any], number: int, failure: Failure) -> None:
        self.poison_written(plan.operation, entry[1 : plan.first_output], number, failure)
        slots = entry[plan.first_output :]
        if len(slots) != len(plan.layouts) or not all(type(slot) is int for slot in slots):
            raise ProtocolError(f"A call of {plan.operation.name[:200]} has the wrong slots.")
        for slot, layout in zip(slots, plan.layouts, strict=True):
            self._storages.poison(slot, failure, layout.span_bytes)

    @contextlib.contextmanager
    def reallocating_overwritten(
        self, operation: plans.Operation, operands: Sequence[Any]
    ) -> Iterator[dict[int, Views]]:
        """If the call overwrites each of its poisoned operands whole, give those new memory.

        Yield the slots' old contents, which are put back if the block raises.
        """
        storages = self._storages
        poisoned = [t for t in tensor_operands(operation, operands) if storages.is_poisoned(t.slot)]
        if not operation.overwrites or not all(
            t.is_written and storages.fills(t.slot, t.layout) for t in poisoned
        ):
            poisoned = []
        poisons = {tensor.slot: storages.slots[tensor.slot] for tensor in poisoned}
        try:
            for slot, _, layout, _ in poisoned:
                storages.allocate(slot, layout.span_bytes, self._backend.device(operation.device))
            yield poisons
        except Exception:
            storages.slots.update(poisons)
            raise

    def poison_written(
        self, operation: plans.Operation, operands: Sequence[Any], number: int, failure: Failure
    ) -> None:
        try:
            tensors = list(tensor_operands(operation, operands))
        except (TypeError, ValueError, KeyError) as error:
            raise ProtocolError(f"A call of {operation.name[:200]} is malformed.") from error
        if operation.name == COLLECTIVE.name:
            self._groups.drop_out(operation, failure)
        self.hold.note_poison(failure, operation.phase)
        if state := state_changed_by(operation):
            self.hold.note_skipped(failure, number, state)
        may_have_moved = failure.is_mispredicted and failure.command == number
        may_be_half_done = operation.name in UNGUARDED and failure.command == number
        for nth, tensor in enumerate(tensors):
            is_kept = is_spared(operation, nth) and not (
                may_be_half_done or (may_have_moved and operation.overwrites)
            )
            if tensor.is_written and not is_kept:
                self._storages.poison(tensor.slot, failure)

    def report(self, activity: str, number: int, error: Exception) -> Failure:
        if isinstance(error, Poisoned):
            return error.failure
        failure = self.describe(activity, number, error)
        self._replies.send(Kind.FAILURE, messages.encode(failure), number)
        self.hold.begin(failure)
        return failure

    def describe(self, activity: str, number: int, error: BaseException) -> Failure:
        try:
            self._backend.synchronize()
        except RuntimeError as fatal:
            raise DeviceBroken(fatal) from error
        kind = next((t.__name__ for t in _USUAL_TYPES if isinstance(error, t)), "RuntimeError")
        text = str(error).strip()[:MAX_ERROR_CHARS]
        if isinstance(error, MemoryError) or "DefaultCPUAllocator: " in text:
            # Libraries that shrink a batch look for CUDA's words.
            kind, text = "OutOfMemoryError", f"CUDA out of memory. (CPU test mode: {text})"
        if kind == "OutOfMemoryError":
            text = f"{text}\n{self._backend.holders()}".strip()
        return Failure(number, activity[:200], kind.lstrip("_"), text, type(error) is Mispredicted)
