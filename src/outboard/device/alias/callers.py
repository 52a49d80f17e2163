"""Give a program CUDA's answers, and PyTorch's own code the true ones.

PyTorch would take CUDA's as a reason to call a driver that is not there.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.core import core
from outboard.device.session.failures import Owner, owner_of

# Dynamo makes the program's calls for it, from here.
_FOR_THE_PROGRAM = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "variables", "torch.py")


@functools.lru_cache(4096)
def is_program(file: str) -> bool:
    return owner_of(file) != Owner.FRAMEWORK or file == _FOR_THE_PROGRAM


def by_caller(for_program: Callable[..., Any], for_pytorch: Callable[..., Any]) -> Any:
    def answer(*arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe().f_back
        chosen = for_program if not caller or is_program(caller.f_code.co_filename) else for_pytorch
        return chosen(*arguments, **keywords)

    return answer


def shown(device: Any) -> Any:
    """Return a device by the name that the program knows it by."""
    is_shown = device.type == "rgpu" and core.shows_cuda()
    return torch.device("cuda", device.index) if is_shown else device


def show_is_cuda(owner: Any, device_of: Callable[[Any], torch.device]) -> None:
    """For a class of PyTorch's own that holds a tensor, and answers for it."""
    owner.is_cuda = property(
        by_caller(lambda self: shown(device_of(self)).type == "cuda", owner.is_cuda.fget)
    )


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Put a function in another's place, and under its name: Dynamo's rules go by names."""

    @functools.wraps(getattr(owner, name, function), updated=())
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    setattr(owner, name, replacement)


def replace_by_caller(owner: Any, name: str, for_program: Any, for_pytorch: Any = None) -> None:
    original = getattr(owner, name)
    answer = by_caller(for_program, for_pytorch or original)
    setattr(owner, name, functools.update_wrapper(answer, original, updated=()))
