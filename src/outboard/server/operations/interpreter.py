"""Make Triton's interpreter do as its compiler does, where kernels often meet a difference."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

_ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_dot", "create_fma")


def _is_narrow(value: Any) -> bool:
    """A comparison's result keeps the type of its operands."""
    is_handle = isinstance(value, interpreter.TensorHandle)
    return is_handle and value.dtype.scalar == tl.bfloat16 and value.data.dtype == numpy.uint16


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    bits = numpy.asarray(value.data.astype(numpy.uint32) << 16, numpy.uint32)
    return interpreter.TensorHandle(bits.view(numpy.float32), tl.float32)


def _narrowed(data: Any) -> Any:
    rounded = torch.from_numpy(numpy.array(data, numpy.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _in_float32(compute: Callable[..., Any], deciding: int | None = None) -> Callable[..., Any]:
    def widening(builder: Any, *arguments: Any) -> Any:
        result = compute(builder, *map(_widened, arguments))
        is_narrow = any(map(_is_narrow, arguments if deciding is None else [arguments[deciding]]))
        return _narrowed(result.data) if is_narrow and result.data.dtype.kind == "f" else result

    return widening


def add_bfloat16() -> None:
    """It would compute with their bits, as integers."""
    builder, reduction = interpreter.InterpreterBuilder, interpreter.ReduceScanOpInterface
    for name in _ARITHMETIC:  # A product has the type of what it is added to.
        setattr(builder, name, _in_float32(getattr(builder, name), 2 if "dot" in name else None))
    cast, apply = builder.cast_impl, reduction.apply

    def cast_exactly(self: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _narrowed(_widened(source).data)
        return cast(self, _widened(source), target)

    def reduce_in_float32(self: Any, given: Any) -> Any:
        tensors = given if isinstance(given, tuple) else (given,)
        if not any(each.dtype == tl.bfloat16 for each in tensors):
            return apply(self, given)
        wide = tuple(t.to(tl.float32) if t.dtype == tl.bfloat16 else t for t in tensors)
        found = apply(self, wide if isinstance(given, tuple) else wide[0])
        if isinstance(found, tuple | list):
            return tuple(a.to(b.dtype) for a, b in zip(found, tensors, strict=True))
        return found.to(tensors[0].dtype)

    builder.cast_impl, reduction.apply = cast_exactly, reduce_in_float32
    builder.get_bf16 = lambda self, value: _narrowed([value])


def add_constants_on_the_left() -> None:
    """`FACTOR * x` would give a constant that holds a tensor."""

    def new(kind: type, value: Any = None) -> Any:
        return value if isinstance(value, tl.tensor) else object.__new__(kind)

    tl.constexpr.__new__ = staticmethod(new)
