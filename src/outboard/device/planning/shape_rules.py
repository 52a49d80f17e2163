"""Shortcuts past the meta kernels that decoding meets at each token, with shapes that never repeat.

Those kernels are written in Python, and take up to 0.5 ms. The core predicts structured operations
by itself, so few are left. A rule gives None for any call that it is unsure of.
"""

from collections.abc import Callable, Hashable, Sequence

from outboard.device.planning.traits import Traits
from outboard.wire.plans import DTYPE_NAMES, Argument, Constant, Device, Layout, Output

MAX_REMEMBERED_QUERIES = 256

Outputs = tuple[Output, ...]
# The last argument runs the meta kernel.
Rule = Callable[[Traits, Sequence[Argument], Callable[[], Outputs]], Outputs | None]

_INT64 = DTYPE_NAMES.index("int64")
_attention_outputs: dict[Hashable, tuple[Outputs, int | None]] = {}


def _arange(traits: Traits, arguments: Sequence[Argument], _: object) -> Outputs | None:
    *bounds, dtype, layout, device, pinned = arguments
    values = [b.value for b in bounds if isinstance(b, Constant) and type(b.value) is int]
    is_plain = dtype in (None, Constant(_INT64)) and layout in (None, Constant(0))
    if not is_plain or device != Device() or pinned not in (None, Constant(False)):
        return None
    if len(values) != len(bounds) or any(abs(value) > 2**50 for value in values):
        return None
    if values[2:] == [0] or not (numbers := range(*values)):
        return None
    return (Layout(_INT64, (len(numbers),), (1,)),)


def _attention(
    traits: Traits, arguments: Sequence[Argument], run_meta: Callable[[], Outputs]
) -> Outputs | None:
    """How many keys there are shows in one number among the outputs, and in no layout."""
    query, key, value, *rest = arguments
    if not (type(key) is type(value) is Layout and len(key.sizes) == len(value.sizes) == 4):
        return None
    length = key.sizes[2]
    kind = (
        *(traits.name, query, key.dtype, value.dtype, key.sizes[:2], value.sizes[:2]),
        *(key.sizes[3], value.sizes[3], length == value.sizes[2], min(length, 2)),
        *(part.dtype if type(part) is Layout else part for part in rest),
    )
    if (known := _attention_outputs.get(kind)) is None:
        debugs = traits.position_of("return_debug_mask")
        if debugs is not None and arguments[debugs] != Constant(False):
            return None
        if len(_attention_outputs) >= MAX_REMEMBERED_QUERIES:
            _attention_outputs.clear()
        names = [result.name for result in traits.schema.returns]
        known = _attention_outputs[kind] = (
            run_meta(),
            names.index("max_k") if "max_k" in names else None,
        )
    outputs, at = known
    return outputs if at is None else (*outputs[:at], Constant(length), *outputs[at + 1 :])


_ATTENTION = (
    "cudnn_attention",
    "efficient_attention",
    "flash_attention",
    "flash_attention_for_cpu",
)
RULES: dict[str, Rule] = {
    **{f"aten::arange{overload}": _arange for overload in ("", ".start", ".start_step")},
    **{f"aten::_scaled_dot_product_{name}": _attention for name in _ATTENTION},
}
