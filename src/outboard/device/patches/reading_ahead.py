"""Ask for many tensors at once, where PyTorch reads them in turn: in a save, and in `model.cpu()`.

The reads themselves stay as they are. Each finds its answer on the way, unless its tensor has been
written since.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from outboard.device import session
from outboard.device.core import Fetch, core
from outboard.pytorch import patching

WINDOW_BYTES = 128 << 20  # Both sides hold what is on its way. A larger tensor waits its turn.


class _Window:
    """Tensors in the order of their reads, each under a key."""

    def __init__(self) -> None:
        self.unasked: dict[int, torch.Tensor | torch.UntypedStorage] = {}
        self._asked: dict[int, tuple[Fetch, int]] = {}
        self._bytes = 0

    def fill(self) -> None:
        opened = session.if_open()
        is_on = opened is not None and opened.options.keeps_values
        while is_on and self.unasked and self._bytes <= WINDOW_BYTES:
            key = next(iter(self.unasked))
            tensor = self.unasked.pop(key)
            if isinstance(tensor, torch.UntypedStorage):
                tensor = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor)
            is_wanted = core.is_plainly_readable(tensor) and tensor.nbytes <= WINDOW_BYTES
            if is_wanted and (fetch := core.fetch(tensor)):
                self._asked[key] = fetch, tensor.nbytes
                self._bytes += tensor.nbytes

    def finish(self, key: int) -> None:
        self.unasked.pop(key, None)
        if key in self._asked:
            self._bytes -= self._asked.pop(key)[1]


_saved = contextvars.ContextVar[_Window | None]("saved", default=None)
_is_moving = contextvars.ContextVar("is_moving", default=False)


def _with_a_window(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def saving(*arguments: Any, **keywords: Any) -> Any:
        before = _saved.set(_Window())
        try:
            return save(*arguments, **keywords)
        finally:
            _saved.reset(before)

    return saving


def _listing(tag_of: Callable[[Any], str]) -> Callable[[Any], str]:
    @functools.wraps(tag_of)
    def tag_and_list(storage: Any) -> str:
        is_ours = isinstance(storage, torch.UntypedStorage) and storage.device.type == "rgpu"
        if is_ours and (window := _saved.get()):
            window.unasked[storage._cdata] = storage
        return tag_of(storage)

    return tag_and_list


def _reading(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def read_in_turn(storage: torch.UntypedStorage, *arguments: Any) -> Any:
        if (window := _saved.get()) is None:
            return read(storage, *arguments)
        window.fill()
        result = read(storage, *arguments)
        window.finish(storage._cdata)
        return result

    return read_in_turn


def _in_order_of_moving(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    for child in module.children():
        yield from _in_order_of_moving(child)
    for parameter in module.parameters(recurse=False):
        yield parameter
        if parameter.is_leaf and parameter.grad is not None:
            yield parameter.grad
    yield from module.buffers(recurse=False)


def _moving(move: Callable[..., Any]) -> Callable[..., Any]:
    """Only the first tensor's result tells where the module is going."""

    @functools.wraps(move)
    def move_in_turn(module: Any, fn: Any, *arguments: Any, **keywords: Any) -> Any:
        if _is_moving.get() or not core.has_session():
            return move(module, fn, *arguments, **keywords)
        window: _Window | None = None

        def convert(tensor: torch.Tensor) -> Any:
            nonlocal window
            is_ours, result = core.is_plainly_readable(tensor), fn(tensor)
            if is_ours and window is None and getattr(result, "is_cpu", False):
                window = _Window()
                window.unasked = {id(each): each for each in _in_order_of_moving(module)}
            if window:
                window.finish(id(tensor))
                window.fill()
            return result

        before = _is_moving.set(True)
        try:
            return move(module, convert, *arguments, **keywords)
        finally:
            _is_moving.reset(before)

    return move_in_turn


def install() -> None:
    for name in ("_save", "_legacy_save"):
        patching.wrap(f"torch.serialization:{name}", _with_a_window)
    patching.wrap("torch.serialization:location_tag", _listing)
    for name in ("cpu", "_write_file"):
        patching.wrap(f"torch:UntypedStorage.{name}", _reading)
    patching.wrap("torch.nn:Module._apply", _moving)
