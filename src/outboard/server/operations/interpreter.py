"""Make Triton's interpreter do as its compiler does, where kernels often meet a difference."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter

_ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_dot", "create_fma")
_SHORT_NAMES = {"float16": "fp16", "float32": "fp32", "float64": "fp64"}
_SHORT_NAMES |= {name: name for name in ("int32", "int64")}
_AS_IN_TORCH = (
    *("abs", "ceil", "floor", "trunc", "sqrt", "rsqrt", "pow", "hypot", "fmod", "copysign"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "isnan", "isinf", "signbit", "nextafter"),
    *("add", "sub", "mul", "div"),
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("finitef", "isfinited"), torch.isfinite),
    "divide": torch.div,
    "rcp": torch.reciprocal,
    "fma": lambda a, b, c: a * b + c,
    "llrint": lambda x: x.round().long(),
}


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


def add_libdevice() -> None:
    """Its functions would return None. Those that PyTorch has too are worked out by that."""
    for name, stub in list(vars(libdevice).items()):
        if inspect.isfunction(stub) and stub.__module__ == libdevice.__name__:
            for home in (libdevice, cuda_libdevice):
                function = functools.wraps(stub)(functools.partial(_call_libdevice, name))
                setattr(home, name, function)


def _call_libdevice(name: str, *given: Any, **_: Any) -> Any:
    plain = name.removeprefix("fast_").removesuffix("f" if name.startswith("fast_") else "_rn")
    compute = _LIBDEVICE.get(plain)
    if compute is None:
        raise NotImplementedError(f"a CPU server does not have libdevice.{name}. Use a GPU.")
    handles = [_widened(interpreter.interpreter_semantic.to_tensor(each).handle) for each in given]
    found = compute(*(torch.from_numpy(numpy.array(handle.data)) for handle in handles)).numpy()
    dtype = tl.int1 if found.dtype == bool else tl.dtype(_SHORT_NAMES[found.dtype.name])
    is_block = any(isinstance(each, tl.tensor) and each.type.is_block() for each in given)
    kind = tl.block_type(dtype, list(found.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(found, dtype), kind)
