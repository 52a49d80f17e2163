"""Which operations a client may name."""

import functools
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPES
from outboard.server.operations import custom
from outboard.wire.own_operations import OWN_OPERATIONS
from outboard.wire.plans import schema_digest

_NAME = re.compile(r"(\w{1,64})::(\w{1,128})(?:\.(\w{1,128}))?", re.ASCII)
# These read files or print. The script interpreter's own operations, `save` among them, have no
# entry in the dispatcher and are refused for that.
_TOUCH_THE_HOST = {"from_file", "_print"}
# These would change a tensor behind the table of storages. The client does them itself.
_LAYOUT_ONLY = torch.Tag.inplace_view
_ATTENTION = "aten::_scaled_dot_product_"
_LAYOUTS = (
    "strided",
    "sparse_coo",
    "sparse_csr",
    "_mkldnn",
    "sparse_csc",
    "sparse_bsr",
    "sparse_bsc",
)
_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_NAMED_NUMBERS: dict[str, Mapping[int, Any]] = {
    "ScalarType": DTYPES,
    "Layout": {number: getattr(torch, name) for number, name in enumerate(_LAYOUTS)},
    "MemoryFormat": {number: getattr(torch, name) for number, name in enumerate(_FORMATS)},
}


@dataclass(frozen=True)
class Parameter:
    name: str
    is_keyword_only: bool
    default: Any
    default_type: type | None  # None if it has no default.
    names: Mapping[int, Any] | None  # What its numbers stand for, if it is a dtype or the like.


@dataclass(frozen=True)
class Kernel:
    op: Any  # None for an operation of our own.
    schema: torch.FunctionSchema
    digest: int
    parameters: tuple[Parameter, ...]
    is_custom: bool
    uses_defaults: bool  # It may use the current device, or draw from that device's generator.
    has_out: bool  # It may resize that argument.
    may_alias: bool  # Some kernels return an argument where their schema promises a new tensor.


def find_kernel(name: str, digest: int) -> Kernel:
    kernel = _look_up(name)
    if kernel.digest != digest:
        raise NotImplementedError(
            f"the server's torch {torch.__version__} has another schema for it: {kernel.schema}. "
            + (
                "Give both sides the same version of the module that defines it."
                if kernel.is_custom
                else "Install the same major.minor version of torch on both sides."
            )
        )
    return kernel


@functools.cache
def _look_up(name: str) -> Kernel:
    if own := OWN_OPERATIONS.get(name):
        return _kernel(None, internals.parse_schema(name + own.signature), False, True)
    parts = _NAME.fullmatch(name)
    namespace, base_name, overload = parts.groups() if parts else ("aten", "", "")
    is_custom = namespace not in ("aten", "prims")
    if is_custom:
        custom.load(name)
    elif namespace == "prims":  # Inductor's decompositions call these, and define some.
        importlib.import_module(internals.INDUCTOR_PRIMS)
    if not parts or not internals.has_kernel(name):
        raise NotImplementedError(
            f"the server's {namespace if is_custom else f'torch {torch.__version__}'} has no such "
            "operation. Run it on the CPU."
        )
    op = getattr(getattr(getattr(torch.ops, namespace), base_name), overload or "default")
    if (not is_custom and base_name in _TOUCH_THE_HOST) or _LAYOUT_ONLY in op.tags:
        raise NotImplementedError(
            "the server runs only operations that compute on tensors. Run it on the CPU."
        )
    draws = torch.Tag.nondeterministic_seeded in op.tags
    return _kernel(op, op._schema, is_custom, is_custom or draws)


def _kernel(op: Any, schema: torch.FunctionSchema, is_custom: bool, uses_defaults: bool) -> Kernel:
    parameters = tuple(
        Parameter(
            a.name,
            a.kwarg_only,
            a.default_value,
            type(a.default_value) if a.has_default_value() else None,
            _NAMED_NUMBERS.get(str(a.real_type).removeprefix("Optional[").removesuffix("]")),
        )
        for a in schema.arguments
    )
    has_out = any(argument.is_out for argument in schema.arguments)
    is_known_fresh = op and (is_structured(op.name()) or op.name().startswith(_ATTENTION))
    digest = schema_digest(str(schema))
    return Kernel(
        op, schema, digest, parameters, is_custom, uses_defaults, has_out, not is_known_fresh
    )


def is_structured(name: str) -> bool:
    """PyTorch generates the code that makes such an operation's outputs."""
    keys = ("CompositeExplicitAutogradNonFunctional", "CPU", "Meta")
    has_kernel = internals.has_kernel_for
    return name.startswith("aten::") and all(has_kernel(name, key) for key in keys)


@functools.cache
def structured_out(name: str, device_type: str) -> Any:
    """Return a structured operation's out= overload, which runs the very same kernel."""
    has_kernel, key = internals.has_kernel_for, device_type.upper()
    op = _look_up(name).op
    if not (op and is_structured(name) and has_kernel(name, key)):
        return None
    inputs = [(a.name, str(a.type)) for a in op._schema.arguments]
    for overload in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, overload)
        *rest, last = other._schema.arguments or [None]
        if last and last.is_out and [(a.name, str(a.type)) for a in rest] == inputs:
            return other if has_kernel(other.name(), key) else None
    return None
