"""What happens when the core has no plan for a call: predict its outputs, or ask the server.

Whenever the prediction fails, or the call is expected to fail, the server decides. So an
error at the call is the real kernel's own, and a check that is too strict costs one wait.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from outboard.device import session
from outboard.device.core import core
from outboard.device.planning.prediction import Unpredictable, predict
from outboard.device.planning.traits import Traits, traits_of
from outboard.device.session.failures import raise_not_capturable
from outboard.errors import ProtocolError
from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPE_NUMBERS, DTYPES, META
from outboard.wire import messages, plans

_KEY = messages.decoder(tuple[int, str, tuple[plans.Argument, ...], int, bytes | None, int, int])
_OPERANDS = messages.decoder(list[Any])
_MASKS = {DTYPE_NUMBERS[torch.bool], DTYPE_NUMBERS[torch.uint8]}
# For one of outboard's own operations: completes the call, and predicts its outputs.
OwnPlanner = Callable[[plans.Operation], tuple[plans.Operation, tuple[plans.Output, ...]]]


class Resolution(NamedTuple):
    outputs: tuple[plans.Output, ...]
    # If the operation has not run, the core applies these and starts the call again.
    resizes: tuple[plans.Resize, ...]
    is_defined: bool  # The server now knows this plan by its number.
    has_run: bool  # The server holds the outputs, for the core to adopt.
    is_reusable: bool  # The next call with the same key has the same outputs.


def resolve(
    own_planners: Mapping[str, OwnPlanner],
    key: bytes,
    packed_operands: bytes,
    number: int,
    layouts: bytes,
    cpu_error: bytes,
    is_captured: bool,
) -> Resolution:
    """`layouts` has the results of a structured operation, if the core could predict them.

    `cpu_error` is the error that the CPU's kernel raised for the call, if any.
    """
    _, name, arguments, device, states, phase, _ = _KEY.decode(key)
    traits = traits_of(name)
    with internals.without_torch_function():
        operation = _describe(traits, arguments, device, states, phase)
        if plan_own := own_planners.get(name):
            return _define(number, *plan_own(operation))
        operands = _OPERANDS.decode(packed_operands)
        if _must_wait(traits, arguments):
            if is_captured:
                raise_not_capturable(f"{name}, whose result the program has to wait for,")
            core.note_synchronizing()
            return _ask(number, operation, operands, is_captured, False, bool(cpu_error))
        try:
            prediction = predict(traits, operation.arguments, operands, layouts)
        except Exception as error:
            is_aten = name.startswith("aten::")  # Nothing says that another's shapes will repeat.
            expects_failure = bool(cpu_error) or (is_aten and not isinstance(error, Unpredictable))
            return _ask(number, operation, operands, is_captured, is_aten, expects_failure)
        opened = session.current()
        corrections = opened.corrections
        if suspicion := opened.expected_failures.suspect(operation, cpu_error):
            answer = _ask(number, operation, operands, is_captured, True, expects_failure=True)
            opened.expected_failures.note_false_alarm(suspicion, operation)
            return answer
        if not corrections.are_needed(operation):
            return _define(number, operation, prediction.outputs, prediction.resizes)
        if not prediction.resizes and (outputs := corrections.apply(operation, prediction.outputs)):
            return _define(number, operation, outputs)
        answer = _ask(number, operation, operands, is_captured, is_reusable=True)
        if not answer.resizes:
            corrections.learn(operation, prediction.outputs, answer.outputs)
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
    expects_failure: bool = False,
) -> Resolution:
    """Have the server run the call. In a capture nothing runs, so there it is only tried."""
    call = messages.Call(number, operation, operands, expects_failure, is_captured)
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
        traits.first_auxiliary,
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
        # A 0-dim tensor cannot widen these operands, so the scalar keeps its full precision.
        return plans.HostScalar(scalar.dtype)
    return plans.HostScalar(DTYPE_NUMBERS[promoted])


@functools.cache
def _example_of(dtype: int) -> Any:
    return torch.zeros((), dtype=DTYPES[dtype], device="cpu").item()


def _must_wait(traits: Traits, arguments: Sequence[plans.Argument]) -> bool:
    if traits.base_name == "index":
        return any(index.dtype in _MASKS for index in plans.layouts_in(arguments[1:2]))
    if traits.base_name == "repeat_interleave":
        return arguments[1] is None  # The argument output_size.
    if traits.name == "aten::_ctc_loss":
        return False  # Its lengths are lists, and so part of the key.
    return traits.depends_on_data
