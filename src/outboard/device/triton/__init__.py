"""Triton: a kernel that is launched here runs on the server.

Only the launch itself is replaced. Grids, heuristics and the autotuner's choices are the program's
own Python, and stay here. Nothing imports Triton before the program has.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from outboard.device import session
from outboard.device.core import core
from outboard.device.session.failures import Owner, owner_of
from outboard.imports import when_imported
from outboard.pytorch import internals, patching


def _is_on_server() -> bool:
    facts = session.current().device
    return facts.has_triton and facts.allows_kernels and internals.has_triton_package()


def _answer(target: str, for_program: Callable[..., bool]) -> None:
    """PyTorch's own code gets the true answer, since it would look for a driver."""
    usual = patching.original(target)

    @functools.wraps(usual)
    def answer(*arguments: Any, **keywords: Any) -> Any:
        file = sys._getframe(1).f_code.co_filename
        if file.endswith(internals.DYNAMO_BUILDER):  # It must know a kernel when it meets one.
            return internals.has_triton_package()
        is_program = owner_of(file) != Owner.FRAMEWORK
        return (is_program and for_program(*arguments, **keywords)) or usual(*arguments, **keywords)

    if hasattr(usual, "cache_clear"):
        vars(answer)["cache_clear"] = usual.cache_clear
    patching.put(target, answer)


def _can_compile(device_type: Any) -> bool:
    if core.translate(torch.device(device_type)).type != "rgpu":
        return False
    facts = session.current().device
    return facts.has_triton or facts.type == "cpu"


def _install_in_dynamo() -> None:
    _answer("torch._dynamo.utils:is_compile_supported", _can_compile)


def _install_in_graphs() -> None:
    for node in (internals.triton_mutation, internals.triton_functional):
        for key in ("AutogradPrivateUse1", "AutocastPrivateUse1"):
            node.fallthrough(internals.parse_dispatch_key(key))


def install() -> None:
    when_imported("triton", lambda: importlib.import_module(f"{__name__}.launching").install())
    _answer("torch.utils._triton:has_triton", _is_on_server)
    when_imported(internals.DYNAMO, _install_in_dynamo)
    when_imported(internals.TRITON_NODES, _install_in_graphs)
