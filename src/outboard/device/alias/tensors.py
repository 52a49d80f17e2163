"""What names CUDA outside the dispatcher: `.cuda(1)`, and the old tensor types."""

import functools
import threading
from typing import Any

import torch

from outboard.device.alias.callers import replace, replace_by_caller, show_is_cuda, shown
from outboard.device.core import core
from outboard.pytorch import patching

_TENSOR_TYPES = (
    "BFloat16",
    "Bool",
    "Byte",
    "Char",
    "Double",
    "Float",
    "Half",
    "Int",
    "Long",
    "Short",
)


class _TensorType(type):
    """torch.cuda.FloatTensor and the like, which are PyTorch's CPU types but for the device."""

    on_host: Any
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *arguments: Any, device: Any = "cuda", **keywords: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], cls):
            return arguments[0].view_as(arguments[0])
        return cls.on_host(*arguments, **keywords).to(device)

    def __instancecheck__(cls, value: Any) -> bool:
        is_ours = isinstance(value, torch.Tensor) and value.device.type == "rgpu"
        return is_ours and value.dtype == cls.on_host.dtype and value.layout == torch.strided


class _DefaultType:
    """Unlike the default device, it holds in every thread, and for `torch.Tensor(...)`."""

    is_cuda = is_installed = False

    def switch(self, is_cuda: bool) -> None:
        self.is_cuda = is_cuda
        torch.set_default_device("cuda" if is_cuda else None)
        if is_cuda and not self.is_installed:
            self.is_installed = True
            self._install()

    def _install(self) -> None:
        make, start = torch.Tensor.__new__, threading.Thread.start

        @functools.wraps(make)
        def make_tensor(cls: Any, *arguments: Any, **keywords: Any) -> Any:
            is_alias = any(torch.is_tensor(a) or torch.is_storage(a) for a in arguments[:1])
            if not self.is_cuda or is_alias:
                return make(cls, *arguments, **keywords)
            device = keywords.pop("device", None) or "cuda"
            return make(cls, make(torch.Tensor, *arguments, **keywords).to(device))

        def start_thread(thread: Any) -> None:
            run = thread.run

            def run_on_cuda() -> None:
                torch.set_default_device("cuda")
                run()

            if self.is_cuda:
                thread.run = run_on_cuda
            start(thread)

        patching.put("torch:Tensor.__new__", staticmethod(make_tensor))
        replace("threading:Thread.start", start_thread)


_default_type = _DefaultType()


def _install_types() -> None:
    for kind in _TENSOR_TYPES:
        on_host = getattr(torch, f"{kind}Tensor")
        members = {"on_host": on_host, "dtype": on_host.dtype, "__module__": "torch.cuda"}
        patching.put(f"torch.cuda:{kind}Tensor", _TensorType(f"{kind}Tensor", (), members))
    convert, set_default = torch.Tensor.type, torch.set_default_tensor_type

    def ours(kind: Any) -> Any:
        if isinstance(kind, str) and kind.startswith(("torch.cuda.", "torch.rgpu.")):
            kind = getattr(torch.cuda, kind.split(".", 2)[2], None)
        return kind if isinstance(kind, _TensorType) else None

    def type_(tensor: torch.Tensor, dtype: Any = None, *rest: Any, **keywords: Any) -> Any:
        if kind := ours(dtype):
            return tensor.to(tensor.device if tensor.device.type == "rgpu" else "cuda", kind.dtype)
        if dtype is not None:
            return convert(tensor, dtype, *rest, **keywords)
        return convert(tensor).replace(".rgpu.", ".cuda.") if core.shows_cuda() else convert(tensor)

    def set_default_tensor_type(t: Any) -> None:
        kind = ours(t)
        set_default(kind.on_host if kind else t)
        _default_type.switch(is_cuda=kind is not None)

    replace("torch:Tensor.type", type_)
    replace("torch:set_default_tensor_type", set_default_tensor_type)


def _as_cuda(device: Any) -> Any:
    if device is not None and (named := torch.device(device)).type == "rgpu":
        return torch.device("cuda", named.index)
    return device


def install() -> None:
    move, default_device = torch.Tensor.cuda, torch.get_default_device

    def cuda(tensor: torch.Tensor, device: Any = None, *rest: Any, **keywords: Any) -> Any:
        # PyTorch reads a bare index as the accelerator's, which is rgpu, and then refuses it.
        return move(tensor, _as_cuda(device), *rest, **keywords)

    replace("torch:Tensor.cuda", cuda)
    replace_by_caller("torch:get_default_device", lambda: shown(default_device()))
    show_is_cuda("torch.nn.utils.rnn:PackedSequence.is_cuda", lambda sequence: sequence.data.device)
    _install_types()
