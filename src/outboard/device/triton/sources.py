"""Describe a Triton function, and all that it uses, in the forms of wire/kernels.py."""

import ast
import enum
import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction, TensorWrapper

from outboard.device.triton import definitions
from outboard.errors import ON_HOST, Unsupported
from outboard.wire import kernels

_SHARED = ("triton", "math", "builtins")  # The server has these too.
_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_ABSENT = object()
Refer = Callable[[Any], kernels.Value | None]  # Describes a tensor, or a number that may change.


@dataclass
class Source:
    number: int
    text: str
    tree: ast.FunctionDef
    scope: dict[str, Any]
    # Where each variable is kept, its name, and what it was: of this function and those it uses.
    watched: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)

    def is_current(self) -> bool:
        for variables, name, value in self.watched:  # noqa: SIM110 (Each launch runs this.)
            if variables.get(name, _ABSENT) is not value:
                return False
        return True


def has_source(value: Any) -> bool:
    """Whether it is made by `triton.jit` or `triton.constexpr_function`."""
    return isinstance(value, JITFunction) or type(value).__name__ == "ConstexprFunction"


def source_of(function: Any) -> Source:
    """A function whose variables have changed is described again."""
    source: Source | None = vars(function).get("outboard_source")
    if source and source.is_current():
        return source
    plain, text = function.fn, function.src
    (tree,) = ast.parse(text).body
    assert isinstance(tree, ast.FunctionDef)
    scope = plain.__globals__ | _closure_of(plain)
    for node, value in zip(tree.args.defaults, plain.__defaults__ or (), strict=False):
        if isinstance(node, ast.Name):  # It may be a variable of the function around this one.
            scope.setdefault(node.id, value)
    source = function.outboard_source = Source(next(definitions.numbers), text, tree, scope)
    source.watched += [(vars(function), k, v) for k, v in vars(function).items() if v is text]
    try:
        _define(function, source)
    except BaseException:
        del function.outboard_source
        raise
    return source


def _closure_of(plain: Any) -> dict[str, Any]:
    cells = zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _define(function: Any, source: Source) -> None:
    describer, plain = Describer(), function.fn
    scope: dict[str, kernels.Value] = {}
    parameters = {node.arg for node in ast.walk(source.tree) if isinstance(node, ast.arg)}
    own = parameters - {node.id for node in source.tree.args.defaults if isinstance(node, ast.Name)}
    for path in sorted(_paths_in(source.tree)):
        if path[0] in source.scope and path[0] not in own:
            if path[0] in plain.__globals__ and path[0] not in plain.__code__.co_freevars:
                source.watched.append((plain.__globals__, path[0], source.scope[path[0]]))
            describer.add_variable(scope, source.scope, path, source.watched)
    for used in describer.used:
        source.watched += used.watched if used is not source else ()
    source.watched = list(
        {(id(place), name): (place, name, v) for place, name, v in source.watched}.values()
    )
    options = {name: getattr(function, name, None) for name in _OPTIONS}
    lines, first = inspect.getsourcelines(plain)
    first += next((n for n, line in enumerate(lines) if line.lstrip().startswith("def ")), 0)
    command = kernels.DefineFunction(
        source.number,
        plain.__name__,
        source.text,
        (plain.__code__.co_filename, max(first, 1)),
        scope,
        options if isinstance(function, JITFunction) else None,
    )
    definitions.known[source.number] = definitions.Definition(command, describer.numbers())


def _paths_in(tree: ast.AST) -> set[tuple[str, ...]]:
    """Return each name that is read, with the attributes that follow it, and all their starts."""
    return {path for node in ast.walk(tree) if (path := path_of(node))}


def path_of(node: ast.AST) -> tuple[str, ...] | None:
    if isinstance(node, ast.Attribute):
        start = path_of(node.value)
        return start and (*start, node.attr)
    return (node.id,) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else None


def is_shared(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _SHARED


class Describer:
    def __init__(self) -> None:
        self.used: list[Source] = []

    def numbers(self) -> list[int]:
        return [source.number for source in self.used]

    def add_variable(
        self,
        described: dict[str, kernels.Value],
        variables: dict[str, Any],
        path: tuple[str, ...],
        watched: list[tuple[dict[str, Any], str, Any]],
    ) -> None:
        name, *rest = path
        value = variables.get(name, _ABSENT)
        is_holder = isinstance(value, types.ModuleType | type)
        if is_holder and not is_shared(_module_of(value)):
            module = described.setdefault(name, kernels.Module(value.__name__, {}))
            assert isinstance(module, kernels.Module)
            if rest and hasattr(value, rest[0]):
                members = {rest[0]: getattr(value, rest[0])}
                if isinstance(value, types.ModuleType) and rest[0] in vars(value):
                    watched.append((vars(value), rest[0], members[rest[0]]))
                self.add_variable(module.members, members, tuple(rest), watched)
        elif name not in described:
            try:
                described[name] = self.describe(value)
            except Unsupported as error:  # It may be only a local variable's namesake.
                described[name] = kernels.Module(f"{name}: {error}", {})

    def describe(self, value: Any, refer: Refer = lambda value: None) -> kernels.Value:
        def made(maker: str, *arguments: Any, refer: Refer = refer) -> kernels.Made:
            parts = tuple(self.describe(argument, refer) for argument in arguments)
            return kernels.Made(kernels.Imported(maker), parts)

        if referred := refer(value):
            return referred
        if isinstance(value, tl.constexpr):
            return made("triton.language:constexpr", value.value, refer=lambda value: None)
        if isinstance(value, enum.Enum):
            return self.describe(value.value)
        if value is None:
            return kernels.Plain(None)
        for kind in (bool, int, float, str):
            if isinstance(value, kind):
                return kernels.Plain(kind(value))
        if isinstance(value, tuple | list):
            items = tuple(self.describe(item, refer) for item in value)
            return kernels.Items(items, getattr(value, "_fields", None))
        if isinstance(value, tl.pointer_type):
            return made("triton.language:pointer_type", value.element_ty)
        if type(value) is tl.dtype:
            return made("triton.language:dtype", value.name)
        if isinstance(value, torch.dtype):
            return kernels.Imported(str(value).replace(".", ":"))
        if isinstance(value, TensorWrapper):
            return made("triton:reinterpret", value.base, value.dtype)
        if type(value).__name__ == "TensorDescriptor" and is_shared(type(value).__module__):
            fields = [self.describe(each, refer) for each in vars(value).values()]
            fields[3] = self.describe(value.block_shape)
            return kernels.Made(kernels.Imported(_name_of(type(value))), tuple(fields))
        if isinstance(value, types.ModuleType) and is_shared(value.__name__):
            return kernels.Imported(f"{value.__name__}:")
        if name := _name_of(value):
            return kernels.Imported(name)
        if has_source(value):
            self.used.append(source := source_of(value))
            return kernels.Function(source.number)
        raise Unsupported(
            f"A Triton kernel on a remote GPU cannot use a {type(value).__name__}.", ON_HOST
        )


def _module_of(value: Any) -> str | None:
    return (
        value.__name__
        if isinstance(value, types.ModuleType)
        else getattr(value, "__module__", None)
    )


def _name_of(value: Any) -> str:
    """Return how the server can import this, if it can."""
    if isinstance(value, tl.PropagateNan):
        return f"triton.language:PropagateNan.{value.name}"
    module, name = _module_of(value), getattr(value, "__name__", "")
    homes = (module, triton.language.__name__) if is_shared(module) else ()
    return next(
        (f"{h}:{name}" for h in homes if getattr(sys.modules.get(h or ""), name, None) is value), ""
    )
