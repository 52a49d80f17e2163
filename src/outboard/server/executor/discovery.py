"""Run an operation whose outputs the client could not predict, and describe them."""

import dataclasses
from typing import Any

import torch

from outboard.pytorch.layouts import dense_layout_of, layout_of
from outboard.server.executor.calls import Context, prepare, tensor_operands
from outboard.server.memory.layouts import (
    InternedLayout,
    check_plain,
    conform,
    intern_layout,
    storage_identity,
)
from outboard.server.memory.storages import Auxiliary, Storages, Views
from outboard.server.operations.catalog import find_kernel
from outboard.wire import messages, plans


def discover(call: messages.Call, context: Context) -> tuple[messages.Called, list[Views]]:
    """Return the reply, and the contents of a slot for each new tensor."""
    storages, device = context.storages, context.backend.device(call.operation.device)
    operands = list(tensor_operands(call.operation, call.operands))
    each_operand, written = iter(operands), []

    def find(operand: Any, layout: InternedLayout) -> Any:
        slot, offset, _, is_written = next(each_operand)
        if not is_written:
            return storages.tensor(operand, layout)
        written.append(storages.alias(slot, offset, layout))
        return written[-1]

    entry = [0, *call.operands]
    returned = prepare(call.operation, context, entry, find)(entry)

    taken, resizes, each_written = set(), [], iter(written)
    for nth, operand in enumerate(operands):
        if isinstance(storages.slots[operand.slot], Auxiliary):
            continue
        identity = storages.storage(operand.slot)._cdata
        taken.add(identity)
        if not operand.is_written:
            continue
        tensor = next(each_written)
        if storage_identity(tensor) != identity or tensor.storage_offset() != operand.offset:
            # The kernel swapped the tensor's memory, which the client's other views cannot follow.
            home = storages.alias(operand.slot, operand.offset, operand.layout)
            tensor = home.resize_(tensor.shape).copy_(tensor)
        if tensor.shape != operand.layout.sizes or tensor.stride() != operand.layout.strides:
            resizes.append(plans.Resize(nth, layout_of(tensor)))

    held: list[Views] = []

    def hold(result: torch.Tensor) -> plans.Layout:
        layout = intern_layout(dense_layout_of(check_plain(result)))
        if (
            call.operation.first_auxiliary is not None
            and len(held) >= call.operation.first_auxiliary
        ):
            held.append(Auxiliary(layout, result, device))
        else:
            tensor = conform(result, layout, device, taken)
            taken.add(storage_identity(tensor))
            held.append({layout: tensor})
        return layout.record

    def describe(result: Any) -> plans.Output:
        if isinstance(result, torch.Tensor):
            return hold(result)
        if isinstance(result, list):
            return plans.Tensors(tuple(None if item is None else hold(item) for item in result))
        if result is not None and not isinstance(result, bool | int | float | str):
            raise NotImplementedError(f"rgpu cannot return a {type(result).__name__}.")
        return None if result is None else plans.Constant(result)

    schema = find_kernel(call.operation.name, call.operation.schema_digest).schema
    results = (returned,) if len(schema.returns) == 1 else returned or ()
    # By the schema, never by what this one call happened to share.
    outputs = tuple(
        plans.Same(_position_of(schema, declared)) if declared.alias_info else describe(result)
        for declared, result in zip(schema.returns, results, strict=True)
    )
    return messages.Called(outputs, tuple(resizes)), held


def try_on_zeros(call: messages.Call, context: Context) -> messages.Called:
    """Describe the outputs, and leave the session's tensors and random numbers as they are."""
    device, zeros = context.backend.device(call.operation.device), Storages()
    sizes_bytes: dict[int, int] = {}
    for slot, offset, layout, _ in tensor_operands(call.operation, call.operands):
        end = offset * layout.dtype.itemsize + layout.span_bytes
        sizes_bytes[slot] = max(end, sizes_bytes.get(slot, 0))
    for slot, size in sizes_bytes.items():
        zeros.slots[slot] = {None: torch.zeros(size, dtype=torch.uint8, device=device)}
    states = [(generator, generator.get_state()) for generator in context.generators.values()]
    try:
        return discover(call, dataclasses.replace(context, storages=zeros))[0]
    finally:
        for generator, state in states:
            generator.set_state(state)


def _position_of(schema: Any, result: Any) -> int:
    for position, argument in enumerate(schema.arguments if result.alias_info.is_write else ()):
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set:
            return position
    raise NotImplementedError("it makes a view that rgpu cannot follow. Run it on the CPU.")
