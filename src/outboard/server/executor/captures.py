"""CUDA graphs. The client holds back the entries of a capture, and sends them all at its end.

So the real capture runs in one go, and nothing of the server's own can fall inside it. A CPU has no
graphs, and runs the entries again at each replay.

A storage that is made in a capture has a *scratch slot* there: its own slot plus SCRATCH_SLOTS.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from outboard.errors import ProtocolError
from outboard.server.backends.base import DeviceGraph
from outboard.server.commands import torch_settings
from outboard.server.executor.calls import Context, tensor_operands
from outboard.server.executor.holding import is_spared, state_changed_by
from outboard.server.executor.plan import Plan, SavedPlan
from outboard.wire import messages
from outboard.wire.messages import SCRATCH_SLOTS
from outboard.wire.plans import Generator, Phase, Record, State, has_operand

_ALLOCATING, _RESTORING = "Allocating a tensor", "Restoring a random state"


class StepFailed(Exception):
    def __init__(self, step: int, activity: str, error: Exception) -> None:
        self.step, self.activity, self.error = step, activity, error


class SavedCapture(Record, frozen=True):
    command: messages.DefineCapture
    plans: dict[int, SavedPlan]
    is_read: dict[int, bool]


class Capture:
    def __init__(
        self, command: messages.DefineCapture, plans: Mapping[int, Plan], context: Context
    ) -> None:
        self.pool, self._command = command.pool, command
        self._must_capture = False
        self.graph: DeviceGraph | None = None
        self._context, self._storages = context, context.storages
        self._index, self._device = command.device, context.backend.device(command.device)
        self._results = dict(command.results)  # The bytes of each storage that outlives it.
        self._steps: list[tuple[str, Callable[[], Any]]] = []
        # For each storage that was there before or is there after: whether its old value is read.
        self._is_read: dict[int, bool] = {}
        self._written = set(self._results)
        self._spared: set[int] = set()  # The model's state among them.
        self.state: int = State.NONE  # The highest that it changes.
        self.phase = Phase.OTHER
        self._allocated_at: dict[int, int] = {}  # The step, by scratch slot, until it is freed.
        self._own_plans: dict[int, Plan] = {}  # The client may make the server forget its own.
        self._states: dict[int, torch.Tensor] = {}
        self._drawn_from: set[int] = set()  # The generators that calls name.
        self._poisonings_seen = -1
        for entry in command.entries or ():
            self._add(entry, plans)
        # What an operation made is never read from before. What was only allocated may be.
        self._is_read = {
            slot: read for slot, read in self._is_read.items() if slot < SCRATCH_SLOTS
        } | {
            slot: slot + SCRATCH_SLOTS in self._allocated_at
            and self._is_read.get(slot + SCRATCH_SLOTS, False)
            for slot in self._results
        }

    def save(self) -> SavedCapture:
        plans = {number: plan.save() for number, plan in self._own_plans.items()}
        return SavedCapture(self._command, plans, self._is_read)

    @classmethod
    def restore(cls, saved: SavedCapture, context: Context) -> "Capture":
        """Its storages are pinned already. It is captured again after its next replay.

        That replay runs the steps one by one, as the warm-up that a capture needs. One of our own
        would run on inputs that the program has not made ready.
        """
        plans = {number: plan.restore(context) for number, plan in saved.plans.items()}
        capture = cls(saved.command, plans, context)
        capture._is_read, capture._must_capture = saved.is_read, True
        return capture

    def _add(self, entry: Any, plans: Mapping[int, Plan]) -> None:
        if type(entry) is int:
            self._allocated_at.pop(entry, None)
            self._is_read.pop(entry, None)
            self._steps.append(("", partial(self._storages.slots.pop, entry, None)))
        elif entry and type(entry[0]) is int and (plan := plans.get(entry[0])):
            if entry[0] not in self._own_plans:
                self._own_plans[entry[0]] = plan.for_a_capture()
            self._add_call(self._own_plans[entry[0]], entry)
        else:
            match messages.to_command(entry):
                case messages.Allocate(slot, size_bytes):
                    step = self._allocated_at[slot] = len(self._steps)
                    self._steps.append(
                        (_ALLOCATING, partial(self._allocate, slot, size_bytes, step))
                    )
                case messages.ResizeStorage(slot, size_bytes):
                    self._steps.append((_ALLOCATING, partial(self._resize, slot, size_bytes)))
                case messages.CopyGenerator(target, source):
                    self._steps.append((_RESTORING, partial(self._copy_state, target, source)))
                case other:
                    raise ProtocolError(f"A capture cannot hold a {type(other).__name__}.")

    def _add_call(self, plan: Plan, entry: list[Any]) -> None:
        operation = plan.operation
        given = zip(filter(has_operand, operation.arguments), entry[1:], strict=False)
        self._drawn_from.update(number for part, number in given if type(part) is Generator)
        operands = list(tensor_operands(operation, entry[1 : plan.first_output]))
        self._spared.update(t.slot for nth, t in enumerate(operands) if is_spared(operation, nth))
        self.state = max(self.state, state_changed_by(operation))
        if operation.phase == Phase.FORWARD:
            self.phase = Phase.FORWARD
        for tensor in sorted(operands, key=lambda tensor: tensor.is_written):
            is_scratch = tensor.slot >= SCRATCH_SLOTS
            is_replaced = tensor.is_written and (
                is_scratch
                or (operation.overwrites and self._storages.fills(tensor.slot, tensor.layout))
            )
            self._is_read.setdefault(tensor.slot, not is_replaced)
            if tensor.is_written and not is_scratch:
                self._written.add(tensor.slot)

        def call() -> None:
            torch_settings.follow(plan.settings)
            plan.run(entry)

        self._steps.append((operation.name, call))

    def _allocate(self, slot: int, size_bytes: int, step: int) -> None:
        """The program may fill such a result itself, so running it again must find the same."""
        slots, own = self._storages.slots, slot - SCRATCH_SLOTS
        if self._allocated_at.get(slot) == step and own in self._results and own in slots:
            slots[slot] = slots[own]
        else:
            self._storages.allocate(slot, size_bytes, self._device)

    def _resize(self, slot: int, size_bytes: int) -> None:
        slots = self._storages.slots
        if slots[slot] is not slots.get(slot - SCRATCH_SLOTS):
            self._storages.resize(slot, size_bytes)

    def _copy_state(self, target: int, source: int) -> None:
        """Activation checkpointing saves a state and restores it, to draw the same numbers."""
        generators = self._context.generators
        if source in self._states:
            generators[target].set_state(self._states[source])
        else:
            self._states[target] = generators[source].get_state()

    def record(self, others: Iterable["Capture"]) -> None:
        """Capture the steps, which runs none of them, and give the results their memory."""
        storages, slots = self._storages, self._storages.slots
        inputs = [slot for slot in self._is_read if slot not in self._results]
        for slot in inputs:
            storages.pin(slot)
        try:
            for slot in inputs:
                storages.check_value(slot)
            generators = [self._context.generators[number] for number in self._drawn_from]
            self.graph = self._context.backend.capture(
                self._index, self._run, generators, self._sharing(others)
            )
            for slot, size_bytes in self._results.items():
                if self.graph:
                    slots[slot] = slots[slot + SCRATCH_SLOTS]
                else:
                    slots[slot] = {None: torch.zeros(size_bytes, dtype=torch.uint8)}
        except BaseException:
            for slot in inputs:
                storages.unpin(slot)
            raise
        finally:
            self._clear_scratch()
        for slot in self._results:
            storages.pin(slot)

    def _sharing(self, others: Iterable["Capture"]) -> DeviceGraph | None:
        return next((each.graph for each in others if each.graph and each.pool == self.pool), None)

    def release(self) -> None:
        for slot in self._is_read:
            self._storages.unpin(slot)
        self._steps.clear()

    def replay(self, others: Iterable["Capture"]) -> None:
        storages = self._storages
        if storages.poisonings != self._poisonings_seen:
            poisoned = list(filter(storages.is_poisoned, self._is_read))
            for slot in filter(self._is_read.get, poisoned):
                storages.check_value(slot)
            for slot in poisoned:
                storages.allocate(slot, 0, self._device)  # A pinned slot gets its own memory back.
            self._poisonings_seen = storages.poisonings
        if self.graph:
            self.graph.replay()
            return
        self._run_into_results()
        if self._must_capture:
            self._must_capture = False
            generators = [self._context.generators[number] for number in self._drawn_from]
            with contextlib.suppress(StepFailed, RuntimeError):  # It then goes on uncaptured.
                self.graph = self._context.backend.capture(
                    self._index, self._run_into_results, generators, self._sharing(others)
                )

    def _run_into_results(self) -> None:
        """The results keep their addresses, which other graphs may have."""
        try:
            self._run()
            for slot in self._results:
                self._storages.overwrite(slot, slot + SCRATCH_SLOTS)
        finally:
            self._clear_scratch()

    def poison_written(self, failure: messages.Failure) -> None:
        """A replay is all or nothing."""
        for slot in self._written - self._spared:
            self._storages.poison(slot, failure, self._results.get(slot))

    def _run(self) -> None:
        settings = torch_settings.followed()
        try:
            for step, (activity, run) in enumerate(self._steps):
                try:
                    run()
                except Exception as error:
                    raise StepFailed(step, activity, error) from None
        finally:
            torch_settings.follow(settings)

    def _clear_scratch(self) -> None:
        slots = self._storages.slots
        for slot in [slot for slot in slots if slot >= SCRATCH_SLOTS]:
            del slots[slot]
