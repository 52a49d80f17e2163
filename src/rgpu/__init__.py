"""Importing this makes `"rgpu"` a PyTorch device: a GPU on an outboard server."""

from typing import Any as _Any

from outboard.device.compiling import compile_backend
from outboard.device.core import core as _core
from outboard.device.register import register_device as _register_device
from outboard.device.session import failures as _failures
from outboard.device.session import opening as _opening
from outboard.device.session import stats as _stats
from outboard.device.session.connect import connect
from outboard.errors import RemoteError, SessionLost, SessionUnreachable

__all__ = [
    "RemoteError",
    "SessionLost",
    "SessionUnreachable",
    "compile_backend",
    "connect",
    "reset",
    "stats",
]


def stats() -> dict[str, _Any]:
    """Return this process's figures so far: `messages`, `waits`, ..., and a `verdict` on them."""
    return _stats.read()


def reset() -> None:
    """End the session, lost or not. The next use opens a new one; old tensors keep raising."""
    _opening.reset()


globals().update(_failures.error_classes())  # RemoteIndexError and the like, as tracebacks say.
_register_device()
_core.note_rgpu_import()
