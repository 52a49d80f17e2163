"""A plan on the server: run the call, check its results against the prediction, and keep them."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import torch

from outboard.server.commands import torch_settings
from outboard.server.executor.calls import Context, Invoke, prepare, prepare_out, tensor_operands
from outboard.server.memory.layouts import (
    InternedLayout,
    Mispredicted,
    conform,
    intern_layout,
    storage_identity,
)
from outboard.server.memory.spares import MAX_SPARE_BYTES, Reusable
from outboard.server.memory.storages import Auxiliary
from outboard.server.operations import custom
from outboard.server.operations.catalog import find_kernel
from outboard.wire import messages, plans

CALLS_BEFORE_REUSE = 32  # Shapes that are used less often would only fill the shelves.

Run = Callable[[list[Any]], None]


class SavedPlan(plans.Record, frozen=True):
    operation: plans.Operation
    outputs: tuple[plans.Output, ...]
    settings: messages.Configure | None

    def restore(self, context: Context) -> "Plan":
        plan = Plan(self.operation, self.outputs, context)
        plan.settings = self.settings
        return plan


class Plan:
    """`run` starts as the careful path, and becomes a quick one once a call has passed.

    The quick paths still check that every result lies where the client expects it.
    """

    def __init__(
        self, operation: plans.Operation, outputs: tuple[plans.Output, ...], context: Context
    ) -> None:
        self.operation, self.settings = operation, torch_settings.followed()
        self.first_output = 1 + sum(map(plans.has_operand, operation.arguments))  # In an entry.
        self.layouts = [intern_layout(layout) for layout in plans.layouts_in(outputs)]
        self._outputs = outputs
        self._context = context
        self._device = context.backend.device(operation.device)
        self._first_auxiliary = (
            len(self.layouts) if operation.first_auxiliary is None else operation.first_auxiliary
        )
        self._copied: set[int] = set()  # Results that the kernel aliases or lays out wrongly.
        self._may_reuse = not custom.is_any_offered()  # Such a kernel may keep its argument.
        self._invoke: Invoke | None = None
        self.run: Run = self._run_carefully

    def for_a_capture(self) -> "Plan":
        """A graph's memory is its own, so this copy neither takes nor leaves a spare."""
        twin = Plan(self.operation, self._outputs, self._context)
        twin.settings, twin._may_reuse = self.settings, False
        return twin

    def save(self) -> SavedPlan:
        return SavedPlan(self.operation, self._outputs, self.settings)

    def release(self) -> None:
        del self.run  # Break the cycle, so that the plan is freed without the collector.

    def _run_carefully(self, entry: list[Any]) -> None:
        # Looked up here, so that an unknown operation fails as a call.
        kernel = find_kernel(self.operation.name, self.operation.schema_digest)
        invoke = self._invoke = self._invoke or prepare(self.operation, self._context, entry)
        returned = invoke(entry)
        must_look = kernel.may_alias or self.operation.writes
        self._keep(entry, returned, self._check_operands(entry) if must_look else set())
        # An out= may be resized at any call, and a custom kernel may return its input at any.
        if not (kernel.has_out or kernel.is_custom):
            self.run = self._run_again

    def _run_again(self, entry: list[Any]) -> None:
        """Many plans are used only once, so the quick path is not made before this."""
        assert self._invoke
        self.run = self._quick_path(self._invoke)
        self.run(entry)

    def _check_operands(self, entry: list[Any]) -> set[int]:
        """Check that those which were written have not moved. Return the storages of all."""
        storages, taken = self._context.storages, set()
        for slot, offset, layout, is_written in tensor_operands(self.operation, entry[1:]):
            if storages.slots[slot].__class__ is Auxiliary:
                continue
            taken.add(storages.storage(slot)._cdata)
            if is_written:
                _check_unmoved(
                    storages.tensor([slot, offset] if offset else slot, layout), layout, offset
                )
        return taken

    def _keep(self, entry: list[Any], returned: Any, taken: set[int]) -> None:
        """Put the results in their slots."""
        storages = self._context.storages
        targets = zip(
            entry[self.first_output :], self.layouts, self._flatten(returned), strict=True
        )
        for nth, (slot, layout, result) in enumerate(targets):
            if nth >= self._first_auxiliary:
                if result is not None and storage_identity(result) in taken:
                    result = result.clone()
                    self._copied.add(nth)
                storages.slots[slot] = Auxiliary(layout, result, self._device)
                continue
            tensor = conform(result, layout, self._device, taken)
            taken.add(identity := storage_identity(tensor))
            storages.slots[slot] = {layout: tensor}
            if tensor is not result and (result is None or identity != storage_identity(result)):
                self._copied.add(nth)

    def _flatten(self, returned: Any) -> list[Any]:
        """Return the results that are new tensors, in the order of their slots."""
        if not self._outputs:
            return []  # The binding of an in-place _foreach operation returns its list.
        results = (returned,) if len(self._outputs) == 1 else returned
        flat = []
        for output, result in zip(self._outputs, results, strict=True):
            if output.__class__ is plans.Layout:
                flat.append(result)
            elif isinstance(output, plans.Tensors):
                pairs = zip(output.items, result, strict=True)
                flat += [tensor for item, tensor in pairs if item is not None]
            elif isinstance(output, plans.Constant) and output.value != result:
                raise Mispredicted(f"it returned {result} where {output.value} was predicted.")
        return flat

    def _quick_path(self, invoke: Invoke) -> Run:
        if not self.layouts:
            return invoke
        if self._copied or any(
            type(part) not in (plans.Layout, NoneType) for part in self._outputs
        ):
            return self._quick_for_several(invoke, self._flatten)
        if len(self._outputs) == 1:
            return self._quick_for_one(invoke)
        places = [n for n, part in enumerate(self._outputs) if part]
        return self._quick_for_several(invoke, lambda returned: [returned[n] for n in places])

    def _quick_for_one(self, invoke: Invoke) -> Run:
        slots, [layout], at, device = (
            self._context.storages.slots,
            self.layouts,
            self.first_output,
            self._device,
        )
        sizes, strides = layout.sizes, layout.strides
        calls_left = (
            CALLS_BEFORE_REUSE if self._may_reuse and layout.span_bytes <= MAX_SPARE_BYTES else 0
        )

        def run(entry: list[Any]) -> None:
            nonlocal calls_left
            if calls_left:
                calls_left -= 1
                if not calls_left and (
                    invoke_into := prepare_out(self.operation, self._context, entry, layout)
                ):
                    self.run = self._quick_with_spares(invoke, invoke_into)
            result = invoke(entry)
            if result.shape != sizes or result.stride() != strides:
                result, calls_left = conform(result, layout, device), 0
            slots[entry[at]] = {layout: result}

        return run

    def _quick_with_spares(self, invoke: Invoke, invoke_into: Callable[..., torch.Tensor]) -> Run:
        slots, spares = self._context.storages.slots, self._context.storages.spares
        [layout], at, device = self.layouts, self.first_output, self._device
        sizes, shelf = layout.sizes, spares.shelf_for(layout, device)
        block_bytes = shelf.block_bytes

        def run(entry: list[Any]) -> None:
            if shelf:
                views = shelf.pop()
                spares.room_bytes += block_bytes
                # A kernel changes the strides of its out= only with its shape.
                if invoke_into(entry, views.tensor).shape != sizes:
                    conform(views.tensor, layout, device)
            else:
                views = Reusable()
                views[layout] = views.tensor = conform(invoke(entry), layout, device)
                views.shelf = shelf
            slots[entry[at]] = views

        return run

    def _quick_for_several(self, invoke: Invoke, flatten: Callable[[Any], list[Any]]) -> Run:
        slots, device, first_output = self._context.storages.slots, self._device, self.first_output
        targets = [
            (first_output + nth, layout, nth >= self._first_auxiliary, nth in self._copied)
            for nth, layout in enumerate(self.layouts)
        ]

        def run(entry: list[Any]) -> None:
            results = flatten(invoke(entry))
            for result, (at, layout, is_auxiliary, is_copied) in zip(results, targets, strict=True):
                if is_auxiliary:
                    auxiliary = result.clone() if is_copied else result
                    slots[entry[at]] = Auxiliary(layout, auxiliary, device)
                    continue
                if is_copied:
                    taken = () if result is None else (storage_identity(result),)
                    result = conform(result, layout, device, taken)
                elif (
                    result.shape != layout.sizes
                    or result.stride() != layout.strides
                    or result.storage_offset()
                ):
                    result = conform(result, layout, device)
                slots[entry[at]] = {layout: result}

        return run


def _check_unmoved(tensor: torch.Tensor, layout: InternedLayout, offset: int) -> None:
    steps = zip(layout.sizes, tensor.stride(), layout.strides, strict=False)
    moved = tensor.storage_offset() != offset or any(n > 1 and a != b for n, a, b in steps)
    if tensor.shape != layout.sizes or (moved and layout.span_bytes):
        raise Mispredicted(
            f"it changed the layout of an argument from {layout.record} to {list(tensor.shape)} "
            f"with strides {tensor.stride()}. Call it without out=, or run it on the CPU."
        )
