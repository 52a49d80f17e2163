"""Importing this makes cuda mean the remote GPU, once the program imports torch.

Under `outboard run`, every Python imports it as it starts: by `outboard.pth` where outboard is
installed, and by `startup/sitecustomize.py` where it is only on PYTHONPATH.
"""

import importlib
import os
from typing import Any

from outboard.imports import when_imported

_put_variable = os.putenv


def _install_alias() -> None:
    from outboard import settings

    if gpus := settings.CUDA_ALIAS.read():
        importlib.import_module("outboard.device.alias").install(gpus)


def _putenv(name: Any, value: Any, /) -> None:
    """A mask that the program sets is its own, even if it equals the one that was inherited."""
    _put_variable(name, value)
    if os.fsdecode(name) == "CUDA_VISIBLE_DEVICES":
        os.environ.pop("OUTBOARD_INHERITED_MASK", None)


if "OUTBOARD_INHERITED_MASK" in os.environ:
    os.putenv = _putenv
when_imported("torch", _install_alias)
