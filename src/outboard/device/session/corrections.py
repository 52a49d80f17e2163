"""What a session has learnt of the operations that meta kernels mispredict.

The server runs the first call of each *class*, and the difference from the prediction is kept. A
class leaves out how large the tensors are, so a later call with a new shape needs no wait. The
server still checks every result.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from outboard.wire import plans
from outboard.wire.handshake import DeviceFacts
from outboard.wire.plans import Layout

MAX_CLASSES = 4096
_HALVES = {plans.DTYPE_NAMES.index(name) for name in ("float16", "bfloat16")}
_PLACEHOLDERS = ((), (0,), (1,))  # The sizes of a result that a kernel has no use for.
_MAX_CHOICE = 4  # A larger integer is a size or an index, and not a mode or a dimension.

Outputs = tuple[plans.Output, ...]


class _Fix(NamedTuple):
    dtype: int
    sizes: tuple[int, ...] | None  # None keeps the predicted ones.
    order: tuple[int, ...]  # The dimensions, from the shortest stride to the longest.


class _Like(NamedTuple):
    output: int  # A result that was predicted empty has the layout of this earlier one.


class _CannotLearn(Exception):
    pass


class Corrections:
    def __init__(self, device: DeviceFacts) -> None:
        self._listed = dict(device.mispredicted)
        self._always_asked: set[str] = set()
        self._fixes: dict[Hashable, tuple[Any, ...] | None] = {}

    def distrust(self, operation: str) -> None:
        """Record a misprediction. If the operation was already corrected, always ask the server."""
        base_name = plans.base_name_of(operation)
        if "always" in self._listed.get(base_name, ()):
            self._always_asked.add(base_name)
        self._listed[base_name] = ("always",)

    def are_needed(self, call: plans.Operation) -> bool:
        listed = self._listed.get(plans.base_name_of(call.name))
        return listed is not None and not conditions_met(call.arguments).isdisjoint(listed)

    def apply(self, call: plans.Operation, predicted: Outputs) -> Outputs | None:
        """Return the corrected outputs, or None if the server must be asked."""
        fixes = self._fixes.get(_class_of(call, predicted))
        if fixes is None or plans.base_name_of(call.name) in self._always_asked:
            return None
        outputs: list[plans.Output] = []
        for output, fix in zip(predicted, fixes, strict=True):
            outputs.append(outputs[fix.output] if type(fix) is _Like else _corrected(output, fix))
        return tuple(outputs)

    def learn(self, call: plans.Operation, predicted: Outputs, real: Outputs) -> None:
        if len(self._fixes) >= MAX_CLASSES:
            self._fixes.clear()
        try:
            pairs = enumerate(zip(predicted, real, strict=True))
            fixes = tuple(_fix_for(*pair, earlier=real[:nth]) for nth, pair in pairs)
        except _CannotLearn:
            fixes = None
        self._fixes.setdefault(_class_of(call, predicted), fixes)


def conditions_met(arguments: Sequence[plans.Argument]) -> set[str]:
    met = {"always"}
    for layout in plans.layouts_in(arguments):
        if layout.dtype in _HALVES:
            met.add("half")
        # An expanded dimension, as in the gradient of a sum, has no say in a result's order.
        stepping = [dim for dim, stride in enumerate(layout.strides) if stride]
        if layout.strides != _dense_strides(layout.sizes, reversed(stepping)):
            met.add("permuted")
    return met


def _class_of(call: plans.Operation, predicted: Outputs) -> Hashable:
    return call.name, *map(_outline, call.arguments), *map(_outline, predicted)


def _outline(part: Any) -> Hashable:
    match part:
        case Layout():
            return part.dtype, tuple(min(n, 2) for n in part.sizes), _order_of(part), part.is_dense
        case plans.Tensors():
            return tuple(map(_outline, part.items))
        case plans.Constant():
            return _outline(part.value)
        case list():  # A long one is data, such as the lengths of a batch's sequences.
            return tuple(
                min(v, 2) if type(v) is int else _outline(v) for v in part[: _MAX_CHOICE + 1]
            )
        case int() if part > _MAX_CHOICE:
            return int
        case float():
            return float
    return part  # type: ignore[no-any-return]


def _order_of(layout: Layout) -> tuple[int, ...]:
    """A dimension of one element has the stride of the next one out, and so goes before it."""
    dims = range(len(layout.sizes))
    return tuple(sorted(dims, key=lambda dim: (layout.strides[dim], layout.sizes[dim] > 1, -dim)))


def _fix_for(predicted: plans.Output, real: plans.Output, earlier: Outputs = ()) -> Any:
    match predicted, real:
        case Layout(), Layout() if real.sizes == predicted.sizes:
            return _Fix(real.dtype, None, _order_of(real))
        case Layout() | None, Layout() if real.sizes in _PLACEHOLDERS:
            return _Fix(real.dtype, real.sizes, _order_of(real))
        case Layout(sizes=(0,)), Layout() if earlier.count(real) == 1:
            return _Like(earlier.index(real))
        case Layout() | plans.Tensors() | None, None:
            return None
        case plans.Tensors(ours), plans.Tensors(theirs) if len(ours) == len(theirs):
            return [_fix_for(*pair) for pair in zip(ours, theirs, strict=True)]  # type: ignore[arg-type]
        case plans.Constant() | plans.Same(), _ if predicted == real:
            return Ellipsis
    raise _CannotLearn


def _corrected(predicted: Any, fix: Any) -> Any:
    if isinstance(fix, list):
        return plans.Tensors(tuple(map(_corrected, predicted.items, fix)))
    if not isinstance(fix, _Fix):
        return fix and predicted
    sizes = predicted.sizes if fix.sizes is None else fix.sizes
    return Layout(fix.dtype, sizes, _dense_strides(sizes, fix.order))


def _dense_strides(sizes: Sequence[int], order: Iterable[int]) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in order:
        strides[dim], step = step, step * max(sizes[dim], 1)
    return tuple(strides)
