"""Give a program CUDA's answers, and PyTorch's own code the true ones.

PyTorch would take CUDA's as a reason to call a driver that is not there.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.api.devices import translate_call
from outboard.device.core import core
from outboard.device.session.failures import Owner, owner_of
from outboard.pytorch import internals
from outboard.pytorch.patching import exists, original, put

# Dynamo makes the program's calls for it, from this file.
_FOR_THE_PROGRAM = os.path.join(os.path.dirname(torch.__file__), internals.DYNAMO_CALLER)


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


def show_is_cuda(target: str, device_of: Callable[[Any], torch.device]) -> None:
    """Patch the `is_cuda` of a class of PyTorch's that holds a tensor."""
    answer = by_caller(lambda self: shown(device_of(self)).type == "cuda", original(target).fget)
    put(target, property(answer))


def replace(target: str, function: Callable[..., Any]) -> None:
    """Put a function in another's place, and under its name: Dynamo's rules go by names."""

    @functools.wraps(original(target) if exists(target) else function, updated=())
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    put(target, replacement)


def replace_by_caller(target: str, for_program: Any, for_pytorch: Any = None) -> None:
    answer = by_caller(for_program, for_pytorch or original(target))
    put(target, functools.update_wrapper(answer, original(target), updated=()))


def translate_arguments_of(target: str) -> None:
    function = original(target)

    def call(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = translate_call(arguments, keywords)
        return function(*arguments, **keywords)

    replace(target, call)
