"""The session's storages, by slot.

A slot holds a dict of the tensors that have been made over its storage, so that a layout which
was seen before costs one look-up. A slot in any other state holds a subclass of dict in which
that look-up misses, so the hot path needs no test for it.
"""

import collections
from typing import Any

import torch

from outboard.pytorch.layouts import with_bits
from outboard.server.backends.attention_seeds import move_seeds_as_needed
from outboard.server.memory.layouts import InternedLayout, conform
from outboard.server.memory.spares import Spares
from outboard.wire.messages import Failure

MAX_VIEWS_PER_STORAGE = 256

Views = dict[
    Any, Any
]  # By InternedLayout, or by (InternedLayout, offset) where the offset is not 0.


class Poison(Views):
    """Takes the place of a storage that a failed operation would have written."""

    def __init__(self, failure: Failure, size_bytes: int) -> None:
        self.failure, self.size_bytes = failure, size_bytes


class Auxiliary(Views):
    """An output that only the kernel's own backward reads, kept in the kernel's own layout."""

    __slots__ = ("device",)

    def __init__(
        self, layout: InternedLayout, tensor: torch.Tensor | None, device: torch.device
    ) -> None:
        self[layout], self.device = tensor, device


_UNUSABLE = frozenset((Poison, Auxiliary))


class Slots(dict[int, Views]):
    def __missing__(self, slot: int) -> Views:
        raise ValueError(f"there is no storage in slot {slot}")


class Poisoned(Exception):
    """An operand has no value, because of this earlier failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def split_operand(operand: Any) -> tuple[int, int]:
    """Return a tensor operand's slot and offset."""
    slot, offset = operand if operand.__class__ is list else (operand, 0)
    if slot.__class__ is not int or offset.__class__ is not int or offset < 0:
        raise ValueError("a tensor's operand is not a slot and an offset")
    return slot, offset


class Storages:
    def __init__(self) -> None:
        self.slots = Slots()
        self.spares, self.poisonings = Spares(), 0
        self.pinned: dict[int, Views] = {}
        self.pins: collections.Counter[int] = collections.Counter()

    def pin(self, slot: int) -> None:
        """A CUDA graph has this storage's address, so the slot keeps it even while poisoned."""
        self.pinned.setdefault(slot, self.slots.get(slot, {}))
        self.pins[slot] += 1

    def unpin(self, slot: int) -> None:
        self.pins[slot] -= 1
        if not self.pins[slot]:
            del self.pins[slot], self.pinned[slot]

    def allocate(self, slot: int, size_bytes: int, device: torch.device) -> None:
        self.slots[slot] = self.pinned.get(slot) or {
            None: torch.empty(size_bytes, dtype=torch.uint8, device=device)
        }

    def resize(self, slot: int, size_bytes: int) -> None:
        if isinstance(poison := self.slots.get(slot), Poison):
            self.slots[slot] = Poison(poison.failure, size_bytes)
        else:
            if (storage := self.storage(slot)).nbytes() != size_bytes:
                storage.resize_(size_bytes)
            # The old views may now reach outside it.
            self.slots[slot] = {None: _empty(torch.uint8, storage).set_(storage)}
        if slot in self.pinned:  # The client replays none of its graphs after this.
            self.pinned[slot] = {} if self.is_poisoned(slot) else self.slots[slot]

    def poison(self, slot: int, failure: Failure, size_bytes: int | None = None) -> None:
        if size_bytes is None:
            size_bytes = self.size_bytes(slot)
        self.slots[slot] = Poison(failure, size_bytes)
        self.poisonings += 1

    def size_bytes(self, slot: int) -> int:
        views = self.slots.get(slot)
        if isinstance(views, Poison):
            return views.size_bytes
        if isinstance(views, Auxiliary):
            return int(next(iter(views)).span_bytes)
        return self.storage(slot).nbytes() if views else 0

    def is_poisoned(self, slot: int) -> bool:
        return isinstance(self.slots.get(slot), Poison)

    def failure_of(self, slot: int) -> Failure | None:
        views = self.slots.get(slot)
        return views.failure if isinstance(views, Poison) else None

    def copy(self, slot: int, source: int) -> None:
        storage = self.storage(source)
        self.slots[slot] = {None: _empty(torch.uint8, storage).set_(storage).clone()}

    def overwrite(self, slot: int, source: int) -> None:
        """Give a storage another's bytes, at its own address."""
        kept, made = self.slots[slot], self.slots[source]
        if isinstance(kept, Auxiliary) and isinstance(made, Auxiliary):
            for target, tensor in zip(kept.values(), made.values(), strict=True):
                if target is not None and tensor is not None:
                    target.copy_(tensor)
        elif (storage := self.storage(slot)) is not self.storage(source) and storage.nbytes():
            storage.copy_(self.storage(source))

    def check_value(self, slot: int) -> None:
        if isinstance(views := self.slots[slot], Poison):
            raise Poisoned(views.failure)

    def fills(self, slot: int, layout: InternedLayout) -> bool:
        """Whether a tensor of this layout covers every byte of the storage."""
        return layout.record.is_dense and layout.span_bytes == self.size_bytes(slot)

    def storage(self, slot: int) -> torch.UntypedStorage:
        storage: torch.UntypedStorage = next(iter(self._usable(slot).values())).untyped_storage()
        return storage

    def span(self, slot: int, offset_bytes: int, size_bytes: int) -> torch.UntypedStorage:
        """Return the slot's storage, after checking that it has these bytes."""
        storage = self.storage(slot)
        if size_bytes and offset_bytes + size_bytes > storage.nbytes():
            raise ValueError(
                f"a tensor reaches byte {offset_bytes + size_bytes} "
                f"of a storage that has {storage.nbytes()}"
            )
        return storage

    def tensor(self, operand: Any, layout: InternedLayout) -> Any:
        """Return the tensor for an operand, making it if this storage has not had it yet."""
        if operand.__class__ is int:
            slot, offset, key = operand, 0, layout
        else:
            slot, offset = operand
            key = layout, offset  # type: ignore[assignment]
        views = self.slots[slot]
        if key in views:
            return views[key]
        if views.__class__ in _UNUSABLE:
            views = self._usable(slot)
        newest = next(reversed(views.values()))
        if newest.dtype is not layout.dtype or layout.bits:
            tensor = self.alias(slot, offset, layout)
            if layout.bits:
                return tensor  # Not kept, because later views are made from the kept ones.
        else:
            tensor = newest.as_strided(layout.sizes, layout.strides, offset)  # Checks the bounds.
        if len(views) >= MAX_VIEWS_PER_STORAGE:
            views.clear()
        views[key] = tensor
        return tensor

    def alias(self, slot: int, offset: int, layout: InternedLayout) -> torch.Tensor:
        """Make a tensor that nothing else uses, so that an operation may resize it."""
        storage = self.span(slot, offset * layout.dtype.itemsize, layout.span_bytes)
        tensor = _empty(layout.dtype, storage).set_(storage, offset, layout.sizes, layout.strides)
        return with_bits(tensor, layout.bits)

    def _usable(self, slot: int) -> Views:
        views = self.slots[slot]
        if views.__class__ not in _UNUSABLE:
            return views
        self.check_value(slot)
        assert isinstance(views, Auxiliary)
        ((layout, tensor),) = views.items()
        if tensor is not None and tensor.device != views.device:
            move_seeds_as_needed()
        conformed = {layout: conform(tensor, layout, views.device)}
        if slot not in self.pinned:  # Or a copy would hide what later replays write.
            self.slots[slot] = conformed
        return conformed


def _empty(dtype: torch.dtype, storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device)
