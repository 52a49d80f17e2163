"""An operation, prepared once so that each call only has to look up its operands.

A loop over the arguments would cost as much as a small kernel's launch. So the look-ups are written
out as a function, once for each *form*: an operation with the types of its arguments. Its source
holds nothing that a client sent, only positions and the names in the server's own schema.
"""

import keyword
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from outboard.pytorch.layouts import DTYPES
from outboard.server.backends.base import Backend
from outboard.server.executor import bindings
from outboard.server.memory.layouts import InternedLayout, intern_layout
from outboard.server.memory.storages import Storages, split_operand
from outboard.server.operations.catalog import Kernel, Parameter, find_kernel, structured_out
from outboard.server.operations.own import OwnKernels
from outboard.wire import plans

MAX_FORMS = 4096

Invoke = Callable[[list[Any]], Any]  # Takes an entry: a plan's number, then operands.
Find = Callable[[Any, InternedLayout], torch.Tensor]
_HOST = torch.device("cpu")
_DEFAULT = "default"  # The type of an argument that can be left out.


@dataclass
class _Form:
    # Takes the function, the slots, `find`, and each argument's part.
    make: Callable[..., Callable[..., Any]]
    function: Callable[..., Any] | None = None  # Known from the first call on.


@dataclass(frozen=True)
class Context:
    backend: Backend
    storages: Storages
    generators: dict[int, torch.Generator]
    own_kernels: OwnKernels
    forms: dict[Hashable, _Form] = field(default_factory=dict)


class TensorOperand(NamedTuple):
    slot: int
    offset: int
    layout: InternedLayout
    is_written: bool


def tensor_operands(operation: plans.Operation, operands: Sequence[Any]) -> Iterator[TensorOperand]:
    """Yield the call's device tensors in order. This is the slow way, for checks and failures."""
    given = iter(operands)
    for position, argument in enumerate(operation.arguments):
        if not plans.has_operand(argument):
            continue
        operand: Any = next(given, None)
        pairs: Any = [(argument, operand)]
        if isinstance(argument, plans.Tensors):
            pairs = zip(argument.items, operand, strict=True)
        for part, item in pairs:
            if isinstance(part, plans.Layout):
                slot, offset = split_operand(item)
                yield TensorOperand(slot, offset, intern_layout(part), position in operation.writes)


def prepare(
    operation: plans.Operation, context: Context, entry: list[Any], find: Find | None = None
) -> Invoke:
    """Return a function that runs the operation on entries like this one.

    `find`, if given, supplies each tensor in turn.
    """
    kernel = find_kernel(operation.name, operation.schema_digest)
    form, fields = _form_of(operation, kernel, context, find)
    if kernel.op is None:
        function = context.own_kernels[operation.name](operation)
    elif find:
        function = kernel.op._op
    else:
        if form.function is None:
            form.function = (
                form.make(partial(bindings.find, kernel.op), *fields)(entry) or kernel.op._op
            )
        function = form.function
    if kernel.uses_defaults:
        function = context.backend.bind(operation.device, function)
    return form.make(function, *fields)


def prepare_out(
    operation: plans.Operation, context: Context, entry: list[Any], layout: InternedLayout
) -> Callable[[list[Any], torch.Tensor], torch.Tensor] | None:
    """Return a function that also takes the tensor to write to, if that is just as good."""
    device = context.backend.device(operation.device)
    out_op = structured_out(operation.name, device.type)
    if out_op is None:
        return None
    kernel = find_kernel(operation.name, operation.schema_digest)
    form, fields = _form_of(operation, kernel, context, None, out_op._schema.arguments[-1].name)
    if form.function is None:
        example = torch.empty_strided(
            layout.sizes, layout.strides, dtype=layout.dtype, device="meta"
        )
        form.function = form.make(partial(bindings.find, out_op), *fields)(entry, example)
    return form.function and form.make(form.function, *fields)


def _form_of(
    operation: plans.Operation, kernel: Kernel, context: Context, find: Find | None, out: str = ""
) -> tuple[_Form, list[Any]]:
    """Return the form, and all that its `make` takes after the function."""
    device = context.backend.device(operation.device)
    lookups = (_NOTHING_KEPT, find) if find else (context.storages.slots, context.storages.tensor)
    types, fields = [], [*lookups]
    for argument, parameter in zip(operation.arguments, kernel.parameters, strict=True):
        kind, part = _describe(argument, parameter, context, device, lookups)
        types.append(kind)
        fields.append(part)
    key = (operation.name, out, *types)
    if (form := context.forms.get(key)) is None:
        if len(context.forms) >= MAX_FORMS:
            context.forms.clear()
        form = context.forms[key] = _Form(_write_out(kernel, operation.arguments, types, out))
    return form, fields


class _NothingKept:
    def __getitem__(self, slot: int) -> dict[InternedLayout, Any]:
        return {}


_NOTHING_KEPT = _NothingKept()


def _describe(
    argument: plans.Argument,
    parameter: Parameter,
    context: Context,
    device: torch.device,
    lookups: tuple[Any, Find],
) -> tuple[Any, Any]:
    """Return all of an argument that a choice of overload can depend on, and its *part*.

    That is a tensor's layout, a constant's value, or else a function that decodes the operand.
    """
    kind = type(argument)  # A match statement would take several times as long.
    part: Any = argument
    if kind is plans.Layout:
        layout = intern_layout(part)
        return layout.type, layout
    if kind is plans.Constant or argument is None:
        value = part and part.value
        named = parameter.names[value] if parameter.names and value is not None else value
        if type(value) is parameter.default_type and value == parameter.default:
            return _DEFAULT, named
        return tuple(map(type, value[:1])) if type(value) is list else type(value), named
    if kind is plans.Tensors:
        first = part.items[0] if part.items else None
        first_type = intern_layout(first).type if type(first) is plans.Layout else first
        return (kind, first_type), _list_decoder(part.items, *lookups)
    if kind is plans.Numbers:
        count = len(part.kinds)
        return (kind, part.kinds[:1]), lambda v: v if v.__class__ is list else [v] * count
    if kind is plans.HostScalar:
        return argument, _scalar_decoder(part)
    return argument, context.generators.__getitem__ if kind is plans.Generator else device


def _scalar_decoder(argument: plans.HostScalar) -> Callable[[Any], torch.Tensor]:
    dtype = DTYPES[argument.dtype]
    return lambda value: torch.scalar_tensor(value, dtype=dtype, device=_HOST)


def _list_decoder(items: Sequence[Any], slots: Any, find: Find) -> Callable[[Any], list[Any]]:
    layouts = [intern_layout(item) for item in items if type(item) is plans.Layout]
    if len(layouts) == len(items):
        return lambda operands: [
            tensor
            if operand.__class__ is int and (tensor := slots[operand].get(layout)) is not None
            else find(operand, layout)
            for operand, layout in zip(operands, layouts, strict=True)
        ]

    def decode(item: Any, operand: Any) -> Any:
        if type(item) is plans.Layout:
            return find(operand, intern_layout(item))
        return item and _scalar_decoder(item)(operand)

    return lambda operands: [decode(*pair) for pair in zip(items, operands, strict=True)]


def _write_out(
    kernel: Kernel, arguments: Sequence[plans.Argument], types: Sequence[Hashable], out: str
) -> Callable[..., Any]:
    """Write the function that makes a form's Invoke. For `add(x, y, alpha=2)`, the Invoke is:

    a0 = entry[1]
    if a0.__class__ is not int or (a0 := slots[a0].get(part0)) is None:
        a0 = find(entry[1], part0)
    ...
    return function(a0, a1, alpha=entry[3])
    """
    lines, passed, index = [], [], 0
    positional = [
        n for n, parameter in enumerate(kernel.parameters) if not parameter.is_keyword_only
    ]
    last_needed = max((n for n in positional if types[n] is not _DEFAULT), default=-1)
    for n, (argument, parameter) in enumerate(zip(arguments, kernel.parameters, strict=True)):
        index += plans.has_operand(argument)
        operand = f"entry[{index}]"
        if not plans.has_operand(argument):
            value = f"part{n}"
        elif isinstance(argument, plans.Number):
            value = operand
        elif isinstance(argument, plans.Layout):
            value = f"a{n}"
            lines += [
                f"a{n} = {operand}",
                f"if a{n}.__class__ is not int or (a{n} := slots[a{n}].get(part{n})) is None:",
                f"    a{n} = find({operand}, part{n})",
            ]
        else:
            value = f"a{n}"
            lines.append(f"a{n} = part{n}({operand})")
        if parameter.is_keyword_only and types[n] is not _DEFAULT:
            name = parameter.name
            is_plain = name.isidentifier() and not keyword.iskeyword(name)
            passed.append(f"{name}={value}" if is_plain else f"**{{{name!r}: {value}}}")
        elif n <= last_needed:
            passed.append(value)
    passed += [f"{out}=out"] if out else []
    lines.append(f"return function({', '.join(passed)})")
    parts = "".join(f", part{n}" for n in range(len(arguments)))
    source = [
        f"def make(function, slots, find{parts}):",
        "    def invoke(entry, out):" if out else "    def invoke(entry):",
        *(f"        {line}" for line in lines),
        "    return invoke",
    ]
    names: dict[str, Any] = {}
    exec(compile("\n".join(source), f"<{kernel.schema.name}>", "exec"), names)
    return names["make"]  # type: ignore[no-any-return]
