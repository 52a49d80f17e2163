"""Tell the upload cache which tensors are parameters and buffers: see csrc/session/weights.h."""

import functools
import itertools
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules import module as hooks

from outboard.device.core import core
from outboard.device.patches.model_state import follow
from outboard.pytorch import patching


def _has_cache() -> bool:
    return not torch.compiler.is_compiling() and core.has_cache()


def is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Parameter)


def _note_own(module: Any) -> None:
    if core.has_cache():
        for tensor in itertools.chain(module._parameters.values(), module._buffers.values()):
            if isinstance(tensor, torch.Tensor):
                core.note_weight(tensor)


def _note_all(model: Module) -> None:
    """Some loaders write straight into a module's tables. They end with `eval`."""
    for module in model.modules() if core.has_cache() else ():
        _note_own(module)


def _on_buffer(module: Any, name: str, buffer: Any) -> None:
    if _has_cache() and isinstance(buffer, torch.Tensor):
        last = module._buffers.get(name)
        core.note_new_buffer(buffer, last if isinstance(last, torch.Tensor) else buffer)


def _follow_new_parameters() -> None:
    make = patching.original("torch.nn:Parameter.__new__")

    @functools.wraps(make)
    def made(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        parameter = make(kind, *arguments, **keywords)
        if _has_cache():
            core.note_new_parameter(parameter)
        return parameter

    patching.put("torch.nn:Parameter.__new__", staticmethod(made))


def _follow_torchscript() -> None:
    wrap = patching.original("torch.jit._serialization:wrap_cpp_module")

    def wrap_and_note(native: Any) -> Any:
        _note_all(model := wrap(native))
        return model

    patching.put("torch.jit._serialization:wrap_cpp_module", wrap_and_note)


def install() -> None:
    hooks.register_module_buffer_registration_hook(_on_buffer)
    follow("torch.nn:Module._apply", _note_own)
    follow("torch.nn:Module.__setstate__", _note_own)
    follow("torch.nn:Module.eval", _note_all)
    _follow_new_parameters()
    _follow_torchscript()
