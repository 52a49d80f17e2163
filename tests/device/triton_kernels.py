"""Kernels for test_triton.py. Triton reads a kernel's source from its file."""

import triton
import triton.language as tl
from triton.language import exp
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh

FACTOR = tl.constexpr(3)


@triton.jit
def positions(BLOCK: tl.constexpr):
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def put(target, at, value, n):
    tl.store(target + at, value, mask=at < n)


@triton.jit
def scale(source, target, n, shift=0.0, BLOCK: tl.constexpr = 4):
    at = positions(BLOCK)
    put(target, at, FACTOR * tl.load(source + at, mask=at < n) + shift, n)


@triton.jit
def twice(x):
    return 2 * x


@triton.jit
def grow(x):
    return exp(x) + libdevice.pow(tanh(x), 2.0)


@triton.jit
def apply(source, target, bias, FUNCTION: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr):
    at = tl.arange(0, 4)
    x = FUNCTION(tl.load(source + at).to(DTYPE))
    if bias is not None:
        x += tl.load(bias + at)
    if MODE == "negated":
        x = -x
    tl.store(target + at, x)


@triton.jit
def add_pair(pair, sizes, target):
    at = tl.arange(0, 4)
    tl.store(target + at, tl.load(pair[0] + at) + sizes[1] * tl.load(pair[1] + at))


@triton.autotune([triton.Config({"BLOCK": size}) for size in (1, 4, 8)], key=["n"])
@triton.heuristics({"IS_EVEN": lambda given: given["n"] % 2 == 0})
@triton.jit
def accumulate(total, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    at = positions(BLOCK)
    tl.atomic_add(total + at, 2.0 if IS_EVEN else 1.0, mask=at < n)


@triton.jit
def mistaken(source, target):
    tl.store(target, tl.load(source))
    tl.store(target + tl.arange(0, 4), tl.no_such_function(source))  # The mistake.


@triton.jit
def through_a_table(addresses, target):
    tl.store(target, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))


@triton.jit
def in_bfloat16(source, target):
    at = tl.arange(0, 16)
    x = tl.load(source + at)
    square = tl.load(source + at[:, None] * 16 + at[None, :])
    tl.store(target + at, x * x - x)
    tl.store(target + 16 + at, tl.where(x < 0.25, -x, x / 3))
    tl.store(target + 32 + at, tl.sum(square, 1))
    tl.store(target + 48 + at, tl.max(tl.dot(square, square), 1))
    tl.store(target + 64 + at, at.to(tl.bfloat16) + x.to(tl.float16).to(tl.bfloat16))


@triton.jit
def copy_block(source, target):
    target.store([0, 0], source.load([0, 0]) + 1)
