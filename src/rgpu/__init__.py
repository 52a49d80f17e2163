"""Importing this makes `"rgpu"` a PyTorch device: a GPU on an outboard server."""

from typing import Any as _Any

from outboard.device import session as _session
from outboard.device.compiling import compile_backend
from outboard.device.core import core as _core
from outboard.device.register import register_device as _register_device
from outboard.device.session import stats as _stats
from outboard.device.session.connect import connect
from outboard.errors import RemoteError, SessionLost

__all__ = ["RemoteError", "SessionLost", "compile_backend", "connect", "reset", "stats"]


def stats() -> dict[str, _Any]:
    """Return this process's figures so far: `messages`, `waits`, ..., and a `verdict` on them."""
    return _stats.read()


def reset() -> None:
    """End the session, lost or not. The next use opens a new one; old tensors keep raising."""
    _session.reset()


_register_device()
_core.note_rgpu_import()
