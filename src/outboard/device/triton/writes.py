"""Find which arguments a kernel may write, from its source. In doubt, it may.

Each variable gets the parameters that it may be computed from. A load's result has none of them.
"""

import ast
import builtins
import inspect
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from outboard.device.triton import sources

_READS = ("load", "load_tensor_descriptor")  # As functions, or as methods of a descriptor.
_WRITES = ("store", "scatter", "atomic_")
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise")
_FACTS = ("dtype", "type", "shape", "numel")
Names = frozenset[str]


@dataclass
class Effects:
    written: set[str] = field(default_factory=set)
    # For each cast to a pointer, the parameters that its address may come from.
    casts: set[Names] = field(default_factory=set)


def effects_of(function: Any, callers: tuple[Any, ...] = ()) -> Effects:
    source = sources.source_of(function)
    if (known := vars(source).get("effects")) is None:
        if any(function is caller for caller in callers):
            return Effects(set(inspect.signature(function.fn).parameters))
        known = vars(source)["effects"] = _Flow(source, (*callers, function)).follow()
    assert isinstance(known, Effects)
    return known


class _Flow:
    def __init__(self, source: sources.Source, callers: tuple[Any, ...]) -> None:
        self._source, self._callers, self._effects = source, callers, Effects()
        parameters = (node.arg for node in ast.walk(source.tree.args) if isinstance(node, ast.arg))
        self._from: dict[str, Names] = {name: frozenset([name]) for name in parameters}

    def follow(self) -> Effects:
        before = None
        while before != self._from:
            before, self._effects = dict(self._from), Effects()
            for statement in self._source.tree.body:
                self._visit(statement)
        return self._effects

    def _visit(self, node: ast.AST | None) -> Names:
        """Return the parameters that this may be computed from."""
        match node:
            case None:
                return frozenset()
            case ast.Name():
                return self._from.get(node.id, frozenset())
            case ast.Attribute() if node.attr in _FACTS:
                self._visit(node.value)
                return frozenset()
            case ast.Call():
                return self._call(node)
            case ast.Assign():
                return self._assign(node.targets, node.value)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr():
                return self._assign([node.target], node.value)
            case ast.For() | ast.comprehension():
                self._assign([node.target], node.iter)
        return frozenset().union(*map(self._visit, ast.iter_child_nodes(node)))

    def _assign(self, targets: Any, value: ast.AST | None) -> Names:
        found = self._visit(value)
        for node in (each for target in targets for each in ast.walk(target)):
            if isinstance(node, ast.Name):
                self._from[node.id] = self._from.get(node.id, frozenset()) | found
        return found

    def _resolve(self, node: ast.AST) -> Any:
        """Return what a name or its attribute is, unless only a launch can tell."""
        path = sources.path_of(node)
        if not path or path[0] in self._from:
            return None
        found = self._source.scope.get(path[0], vars(builtins).get(path[0]))
        for name in path[1:]:
            found = getattr(found, name, None)
        return found.value if isinstance(found, tl.constexpr) else found

    def _is_pointer_type(self, node: ast.AST) -> bool:
        found = self._resolve(node.func if isinstance(node, ast.Call) else node)
        return found is tl.pointer_type or isinstance(found, tl.pointer_type)

    def _call(self, node: ast.Call) -> Names:
        callee, effects = self._resolve(node.func), self._effects
        given = list(map(self._visit, node.args))
        named = {keyword.arg: self._visit(keyword.value) for keyword in node.keywords}
        name = getattr(callee, "__name__", "")
        if callee is None and isinstance(node.func, ast.Attribute):
            name, given = node.func.attr, [self._visit(node.func.value), *given]
        everything = frozenset().union(*given, *named.values())
        is_spread = None in named or any(isinstance(each, ast.Starred) for each in node.args)
        is_own = callee is not None and not sources.is_shared(getattr(callee, "__module__", None))
        if is_own and sources.has_source(callee) and not is_spread:
            bound = dict(zip(inspect.signature(callee.fn).parameters, given, strict=False)) | named
            inner = effects_of(callee, self._callers)

            def outer(names: Any) -> Names:
                return frozenset().union(*(bound.get(name, ()) for name in names))

            effects.written |= outer(inner.written)
            effects.casts |= set(map(outer, inner.casts))
            if not callee.fn.__code__.co_flags & inspect.CO_VARARGS:
                return everything
        if is_own or not name or name in _OPAQUE:
            effects.written |= everything
        elif name.startswith(_WRITES):
            effects.written |= given[0] if given and not is_spread else everything
            return frozenset()
        elif name in _READS:
            return frozenset()
        elif name in ("to", "cast") and any(map(self._is_pointer_type, node.args)):
            effects.casts.add(given[0] if given else everything)
        return everything
