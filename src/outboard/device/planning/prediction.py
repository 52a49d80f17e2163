"""Work out an operation's outputs without the server."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from outboard.device.interrupts import interrupts_held
from outboard.device.planning.shape_rules import RULES
from outboard.device.planning.traits import Traits
from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPES, META, dense_layout_of, is_plain, meta_tensor
from outboard.wire import messages, plans

_LAYOUTS = messages.decoder(tuple[plans.Layout, ...])


class Unpredictable(Exception):
    """There is no meta kernel, or its answer is of no use."""


class Prediction(NamedTuple):
    outputs: tuple[plans.Output, ...]
    resizes: tuple[plans.Resize, ...] = ()


def predict(
    traits: Traits, arguments: Sequence[plans.Argument], operands: Sequence[Any], layouts: bytes
) -> Prediction:
    """Raise Unpredictable, or whatever the meta kernel raises for arguments that it refuses."""
    if layouts:
        pairs = zip(traits.returned_arguments, _LAYOUTS.decode(layouts), strict=True)
        return Prediction(tuple(new if at is None else plans.Same(at) for at, new in pairs))
    if rule := RULES.get(traits.name):
        outputs = rule(traits, arguments, lambda: _run_meta(traits, arguments, operands).outputs)
        if outputs:
            return Prediction(outputs)
    return _run_meta(traits, arguments, operands)


def _run_meta(
    traits: Traits, arguments: Sequence[plans.Argument], operands: Sequence[Any]
) -> Prediction:
    given = iter(operands)
    values = [
        _stand_in(part, next(given) if plans.has_operand(part) else None) for part in arguments
    ]
    named = list(zip(traits.keywords, values, strict=True))
    # The first meta kernels import dynamo and sympy, and an import that is cut short stays broken.
    may_import = not internals.is_dynamo_imported()
    try:
        with interrupts_held() if may_import else contextlib.nullcontext():
            returned = traits.op._op(
                *(value for keyword, value in named if keyword is None),
                **{keyword: value for keyword, value in named if keyword is not None},
            )
    except NotImplementedError as error:
        raise Unpredictable from error
    results = (returned,) if len(traits.returned_arguments) == 1 else returned or ()
    outputs = tuple(
        _output(result) if position is None else plans.Same(position)
        for position, result in zip(traits.returned_arguments, results, strict=True)
    )
    return Prediction(outputs, _resizes(traits, arguments, values) if traits.writes else ())


def _stand_in(argument: plans.Argument, operand: Any) -> Any:
    match argument:
        case plans.Layout():
            return meta_tensor(argument)
        case plans.Constant():
            return argument.value
        case plans.Number():
            return operand
        case plans.Numbers():
            return operand if isinstance(operand, list) else [operand] * len(argument.kinds)
        case plans.HostScalar():
            return torch.tensor(operand, dtype=DTYPES[argument.dtype], device="cpu")
        case plans.Tensors():
            return [_stand_in(*pair) for pair in zip(argument.items, operand, strict=True)]
        case plans.Device():
            return META
    return None  # Also for a generator, which a meta kernel does not draw from.


def _output(result: Any) -> plans.Output:
    if result is None:
        return None
    if isinstance(result, list):
        return plans.Tensors(tuple(None if item is None else _fresh(item) for item in result))
    return _fresh(result) if isinstance(result, torch.Tensor) else plans.Constant(result)


def _fresh(result: torch.Tensor) -> plans.Layout:
    """A new tensor is dense, even where a decomposition on meta made it by a view."""
    if not is_plain(result):
        raise Unpredictable
    return dense_layout_of(result)


def _resizes(
    traits: Traits, arguments: Sequence[plans.Argument], values: Sequence[Any]
) -> tuple[plans.Resize, ...]:
    resizes, nth = [], 0
    for position, (argument, value) in enumerate(zip(arguments, values, strict=True)):
        is_list = isinstance(argument, plans.Tensors)
        parts = argument.items if isinstance(argument, plans.Tensors) else (argument,)
        for part, tensor in zip(parts, value if is_list else (value,), strict=True):
            if not isinstance(part, plans.Layout):
                continue
            if tensor.shape != part.sizes:
                if position not in traits.outs:
                    raise RuntimeError("an in-place operation cannot change its tensor's shape")
                resizes.append(plans.Resize(nth, _fresh(tensor)))
            nth += 1
    return tuple(resizes)
