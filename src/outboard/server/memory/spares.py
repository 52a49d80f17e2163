"""Small results are kept when the client frees them, for a later call to write into.

Making and destroying a tensor is about half of what a small operation costs the host. A spare
also keeps the views that were made of it.
"""

import weakref
from typing import Any

import torch

from outboard.server.memory.layouts import InternedLayout

MAX_SPARE_BYTES = 256 << 10
MAX_TOTAL_BYTES = 16 << 20
_MIN_BLOCK_BYTES = 512  # CUDA's allocator gives no less.


class Shelf(list["Reusable"]):
    """The spares of one layout on one device."""

    __slots__ = ("__weakref__", "block_bytes")

    def __init__(self, layout: InternedLayout) -> None:
        self.block_bytes = max(layout.span_bytes, _MIN_BLOCK_BYTES)


class Reusable(dict[Any, Any]):
    """A slot's contents, as made by a plan that can also write into them."""

    __slots__ = ("shelf", "tensor")
    shelf: Shelf
    tensor: torch.Tensor


class Spares:
    """For speed, the executor fills the shelves and plans take from them, and both keep count."""

    def __init__(self) -> None:
        self.room_bytes = MAX_TOTAL_BYTES
        self._shelves: weakref.WeakValueDictionary[Any, Shelf] = weakref.WeakValueDictionary()

    def shelf_for(self, layout: InternedLayout, device: torch.device) -> Shelf:
        return self._shelves.setdefault((layout, device), Shelf(layout))

    def clear(self) -> None:
        for shelf in list(self._shelves.values()):
            shelf.clear()
        self.room_bytes = MAX_TOTAL_BYTES
