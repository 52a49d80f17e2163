"""Have PyTorch's optimizers and `torch.accelerator` know of the device's CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.api.cuda_graphs import AcceleratorGraph
from outboard.device.core import core
from outboard.pytorch import patching


def _checking_capturable(check: Callable[[Any], None]) -> Callable[[Any], None]:
    """PyTorch checks this only on its own devices. Adam's count of steps would be frozen."""

    @functools.wraps(check)
    def checked(optimizer: Any) -> None:
        if torch.compiler.is_compiling() or not core.has_session():
            check(optimizer)
        elif core.is_capturing() and not all(g["capturable"] for g in optimizer.param_groups):
            raise RuntimeError(
                "Attempting CUDA graph capture of step() for an instance of "
                f"{type(optimizer).__name__} but param_groups' capturable is False. Make it with "
                "capturable=True."
            )

    return checked


def install() -> None:
    check = "torch.optim:Optimizer._accelerator_graph_capture_health_check"
    patching.wrap(check, _checking_capturable)
    if patching.exists("torch.accelerator:Graph"):
        patching.put("torch.accelerator:Graph", AcceleratorGraph)
