"""A step of small Triton launches. Triton reads a kernel's source from its file."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit
def _add(x, y, total, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


def build(device: str, launches: int) -> Callable[[], torch.Tensor]:
    x, y, total = (torch.ones(16).to(device) for _ in range(3))

    def step() -> torch.Tensor:
        for _ in range(launches):
            _add[lambda meta: (triton.cdiv(16, meta["BLOCK"]),)](x, y, total, 16, BLOCK=16)
        return total

    return step
