"""Keep PyTorch from using cuDNN, which the CUDA shim lacks. It may run in any Python."""

from __future__ import annotations

import importlib.util
import os
import sys


def _turn_cudnn_off() -> None:
    """Many programs turn it on again, as a matter of habit, so the switches are disconnected."""
    torch = sys.modules["torch"]
    for name in ("_set_cudnn_enabled", "_set_sdp_use_cudnn"):
        if switch := getattr(torch._C, name, None):
            switch(False)
            setattr(torch._C, name, _ignore)
    vars(type(torch.backends.cudnn))["enabled"].setter = _ignore


def _ignore(value: bool) -> None:
    pass


def install() -> None:
    """The program's Python may not have outboard, so this takes the one file that it needs."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "imports.py")
    spec = importlib.util.spec_from_file_location("outboard_imports", path)
    assert spec and spec.loader
    spec.loader.exec_module(imports := importlib.util.module_from_spec(spec))
    imports.when_imported("torch", _turn_cudnn_off)
