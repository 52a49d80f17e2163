"""What happens when the core has no plan for a call: predict its outputs, or ask the server.

Whenever the prediction fails, or the call looks like a mistake, the server has the last word. So an
error at the call is the real kernel's own, and a check that is too strict costs one wait.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from outboard.device import session
from outboard.device.api.cuda_graphs import raise_not_capturable
from outboard.device.compiling import segments
from outboard.device.core import core
from outboard.device.planning.layouts import DTYPE_NUMBERS, DTYPES, META
from outboard.device.planning.prediction import Unpredictable, predict
from outboard.device.planning.traits import Traits, traits_of
from outboard.errors import ProtocolError
from outboard.wire import messages, plans
from outboard.wire.graphs import GRAPH_OPERATION

_KEY = messages.decoder(tuple[int, str, tuple[plans.Argument, ...], int, bytes | None, int, int])
_OPERANDS = messages.decoder(list[Any])
_MASKS = {DTYPE_NUMBERS[torch.bool], DTYPE_NUMBERS[torch.uint8]}


class Resolution(NamedTuple):
    outputs: tuple[plans.Output, ...]
    # If the operation has not run, the core applies these and starts the call again.
    resizes: tuple[plans.Resize, ...]
    is_defined: bool  # The server now knows this plan by its number.
    has_run: bool  # The server holds the outputs, for the core to adopt.
    is_reusable: bool  # The next call with the same key has the same outputs.


def resolve(
    key: bytes,
    packed_operands: bytes,
    number: int,
    layouts: bytes,
    objection: bytes,
    is_captured: bool,
) -> Resolution:
    """`layouts` has the results of a structured operation, if the core could predict them.

    `objection` is what the CPU's kernel has against the call, if anything.
    """
    _, name, arguments, device, states, phase, _ = _KEY.decode(key)
    traits = traits_of(name)
    with torch._C.DisableTorchFunction():
        operation = _describe(traits, arguments, device, states, phase)
        if name == GRAPH_OPERATION:
            return _define(number, *segments.plan(operation))
        operands = _OPERANDS.decode(packed_operands)
        if _must_wait(traits, arguments):
            if is_captured:
                raise_not_capturable(f"{name}, whose result the program has to wait for,")
            core.note_synchronizing()
            return _ask(number, operation, operands, is_captured, False, bool(objection))
        try:
            prediction = predict(traits, operation.arguments, operands, layouts)
        except Exception as error:
            is_aten = name.startswith("aten::")  # Nothing says that another's shapes will repeat.
            doubted = bool(objection) or (is_aten and not isinstance(error, Unpredictable))
            return _ask(number, operation, operands, is_captured, is_aten, doubted)
        opened = session.current()
        corrections = opened.corrections
        if doubt := opened.doubts.about(traits, arguments, objection):
            answer = _ask(number, operation, operands, is_captured, is_reusable=True, doubted=True)
            opened.doubts.overrule(doubt, arguments)
            return answer
        if not corrections.are_needed(traits, arguments):
            return _define(number, operation, prediction.outputs, prediction.resizes)
        if not prediction.resizes and (
            outputs := corrections.apply(traits, arguments, prediction.outputs)
        ):
            return _define(number, operation, outputs)
        answer = _ask(number, operation, operands, is_captured, is_reusable=True)
        if not answer.resizes:
            corrections.learn(traits, arguments, prediction.outputs, answer.outputs)
        return answer


def _define(
    number: int,
    operation: plans.Operation,
    outputs: tuple[plans.Output, ...],
    resizes: tuple[plans.Resize, ...] = (),
) -> Resolution:
    if not resizes:
        session.send(messages.Define(number, operation, outputs))
    return Resolution(outputs, resizes, not resizes, has_run=False, is_reusable=True)


def _ask(
    number: int,
    operation: plans.Operation,
    operands: list[Any],
    is_captured: bool,
    is_reusable: bool,
    doubted: bool = False,
) -> Resolution:
    """Have the server run the call. In a capture nothing runs, so there it is only tried."""
    call = messages.Call(number, operation, operands, doubted, is_captured)
    reply = session.request(call)
    if not isinstance(reply, messages.Called):
        raise ProtocolError(f"The server answered {operation.name} with {type(reply).__name__}.")
    if is_captured and reply.resizes:
        raise_not_capturable(f"{operation.name}, which resizes an argument,")
    is_defined = (is_reusable or is_captured) and not reply.resizes
    if is_defined:
        session.send(messages.Define(number, operation, reply.outputs))
    return Resolution(
        reply.outputs, reply.resizes, is_defined, not is_captured, is_reusable and is_defined
    )


def _describe(
    traits: Traits,
    arguments: tuple[plans.Argument, ...],
    device: int,
    states: bytes | None,
    phase: int,
) -> plans.Operation:
    writes = traits.writes
    if traits.statistics:
        training = traits.position_of("training")
        if training is None or arguments[training] == plans.Constant(True):
            writes = tuple(sorted({*writes, *traits.statistics}))
    return plans.Operation(
        traits.name,
        traits.digest,
        tuple(
            _unwrap(argument, traits, arguments)
            if isinstance(argument, plans.HostScalar) and argument.wrapped
            else argument
            for argument in arguments
        ),
        writes,
        traits.overwrites and writes == traits.writes,
        traits.first_note,
        device,
        states if writes else None,
        phase,
    )


def _unwrap(
    scalar: plans.HostScalar, traits: Traits, arguments: Sequence[plans.Argument]
) -> plans.Argument:
    """Python cannot make a wrapped number. Choose what is promoted the same way as one."""
    example = _example_of(scalar.dtype)
    if traits.takes_python_numbers:
        return plans.Number(type(example).__name__[0])
    inputs = [part for i, part in enumerate(arguments) if i not in traits.outs]
    others = list(plans.layouts_in(inputs))
    common = functools.reduce(torch.promote_types, (DTYPES[t.dtype] for t in others), torch.bool)
    promoted = torch.result_type(torch.empty(1, dtype=common, device=META), example)
    if promoted == common and any(other.sizes for other in others):
        return plans.HostScalar(scalar.dtype)  # It yields to them as it is, with all its digits.
    return plans.HostScalar(DTYPE_NUMBERS[promoted])


@functools.cache
def _example_of(dtype: int) -> Any:
    return torch.zeros((), dtype=DTYPES[dtype], device="cpu").item()


def _must_wait(traits: Traits, arguments: Sequence[plans.Argument]) -> bool:
    if traits.base_name == "index":
        return any(index.dtype in _MASKS for index in plans.layouts_in(arguments[1:2]))
    if traits.base_name == "repeat_interleave":
        return arguments[1] is None  # Its output_size.
    if traits.name == "aten::_ctc_loss":
        return False  # Its lengths are lists, and so part of the key.
    return traits.depends_on_data
