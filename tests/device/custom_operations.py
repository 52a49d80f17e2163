"""A user's own operations, for `outboard serve --import`."""

import os

import torch
from torch import Tensor


@torch.library.custom_op("ours::cube", mutates_args=(), device_types=("cpu", "cuda"))
def cube(x: Tensor, scale: float) -> Tensor:
    return x**3 * scale


cube.register_fake(lambda x, scale: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, grad: (grad * 3 * ctx.saved_tensors[0] ** 2 * ctx.scale, None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "scale", inputs[1]),
    ),
)


@torch.library.custom_op("ours::process", mutates_args=())
def process(x: Tensor) -> Tensor:
    return x.new_full((), os.getpid(), dtype=torch.int64)


@torch.library.custom_op("ours::index", mutates_args=(), device_types="cpu")
def positive(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy()[x.numpy() > 0])


@torch.library.custom_op("ours::double_", mutates_args=("x",), device_types="cpu")
def double_(x: Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("ours::after_waiting", mutates_args=(), device_types="cuda")
def after_waiting(x: Tensor) -> Tensor:
    """It waits in a way that PyTorch's own check does not see, which spoils a capture."""
    torch.cuda.synchronize()
    return x.clone()


after_waiting.register_fake(torch.empty_like)


@torch.library.custom_op("ours::square", mutates_args=())
def square(x: Tensor) -> Tensor:
    return x * x


square.register_fake(torch.empty_like)
square.register_autocast("cuda", torch.float32)

_library = torch.library.Library("ours", "FRAGMENT")
_library.define("twice(Tensor x) -> Tensor")
_library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
torch.library.register_autocast("ours::twice", "cuda", torch.float32)
