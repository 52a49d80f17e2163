"""Operations from outside PyTorch: torchvision's, torchaudio's, and those that `--import` adds.

The listener never imports these modules, because one that computed or touched CUDA would break
the sessions that are forked from it. A session imports them when it first needs one.
"""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from outboard.errors import CannotServe
from outboard.pytorch import internals
from outboard.wire.graphs import KNOWN_LIBRARIES

# A module may bring these in with its own imports. They touch files or other hosts, or are
# PyTorch's own machinery.
_NEVER = {
    *("aten", "prims", "rngprims", "debugprims", "inductor", "streams", "export", "outboard"),
    *("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem", "fsdp"),
    *("image", "video_reader", "torchcodec_ns"),
}

_offered: dict[str, Sequence[str]] = {}  # The modules to import, by operation.
_as_imported: dict[str, dict[str, Any]] = {}  # By module: what its variables were at first.


def operations_added_by(modules: Sequence[str]) -> tuple[str, ...]:
    """Import the modules, and list their operations that have kernels. Call this in a child."""
    before = set(internals.all_operations())
    for module in modules:
        try:
            _import(module)
        except (Exception, SystemExit) as error:
            raise CannotServe(
                f"--import {module} failed: {type(error).__name__}: {error}.",
                f"Give a .py file, or a module that {sys.executable} can import from this folder.",
            ) from None
    has_kernel = internals.has_kernel_for
    return tuple(
        name
        for name in sorted(set(internals.all_operations()) - before)
        if name.partition("::")[0] not in _NEVER
        and not has_kernel(name, "CompositeImplicitAutograd")
    )


def offer(modules: Sequence[str], operations: Sequence[str]) -> None:
    _offered.update(dict.fromkeys(operations, modules))


def is_any_offered() -> bool:
    return bool(_offered)


def load(name: str) -> None:
    """Make an operation exist, or say what would."""
    namespace = name.partition("::")[0]
    if name in _offered:
        for module in _offered[name]:
            _import(module)
    elif namespace not in KNOWN_LIBRARIES:
        raise NotImplementedError(
            "the server does not have this operation. Start it with `outboard serve --import "
            "MODULE`, naming the module that defines the operation, or run it on the CPU."
        )
    elif importlib.util.find_spec(namespace) is None:
        raise NotImplementedError(
            f"the server does not have {namespace}. Install it there, for {sys.executable}, and "
            f"check it with `outboard serve --import {namespace}`. Or run the operation on the CPU."
        )
    else:
        importlib.import_module(namespace)


def _import(module: str) -> None:
    folder = os.getcwd()
    if module.endswith(".py"):
        file = Path(module).resolve(strict=True)
        folder, module = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that a random.py there hides nothing.
    with torch.inference_mode(False):
        importlib.import_module(module)
    if module not in _as_imported:
        _as_imported[module] = _variables_of(module)


def changed_variable() -> str | None:
    """Name a variable that an imported module has changed. A new process would not have that."""
    for module, before in _as_imported.items():
        for name, now in _variables_of(module).items():
            if before.get(name) != now:
                return f"{module}.{name}"
    return None


def _variables_of(module: str) -> dict[str, Any]:
    def mark(value: Any, is_inside: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            return id(value), value.is_inference() or value._version
        if isinstance(value, dict | list | set) and not is_inside:
            items = value.values() if isinstance(value, dict) else value
            return [mark(item, is_inside=True) for item in items]
        return repr(value) if isinstance(value, int | float | str) else id(value)

    return {
        name: mark(value)
        for name, value in vars(sys.modules[module]).items()
        if not (name.startswith("__") or inspect.ismodule(value))
    }
