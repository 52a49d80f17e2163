"""A session's slots as data, for parking. Their bytes are written apart, in `Numbering`'s order."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from outboard.pytorch.layouts import DTYPES, layout_of
from outboard.server.backends.base import Backend
from outboard.server.memory.layouts import intern_layout
from outboard.server.memory.storages import Auxiliary, Poison, Views
from outboard.wire.messages import Failure
from outboard.wire.plans import Layout, Record


class SavedStorage(Record, frozen=True):
    device: int | None  # None is the host's own memory.
    size_bytes: int


class SavedPoison(Record, frozen=True, tag=0):
    failure: Failure
    size_bytes: int


class SavedAuxiliary(Record, frozen=True, tag=1):
    expected: Layout
    device: int
    tensor: tuple[int, int, Layout] | None  # Its storage, offset and real layout.


SavedViews: TypeAlias = int | SavedPoison | SavedAuxiliary | None  # A number is a storage's.


class Numbering:
    """Gives each storage one number, however many slots share it."""

    def __init__(self, backend: Backend, saved: Iterable[SavedStorage] = ()) -> None:
        """Those that are given are allocated, and not yet filled."""
        self._backend = backend
        self._numbers: dict[int, int] = {}
        self.storages = [
            torch.UntypedStorage(each.size_bytes, device=self._device(each.device))
            for each in saved
        ]

    def _device(self, index: int | None) -> torch.device:
        return torch.device("cpu") if index is None else self._backend.device(index)

    def describe(self) -> list[SavedStorage]:
        devices = self._backend.devices
        return [
            SavedStorage(
                devices.index(each.device) if each.device in devices else None, each.nbytes()
            )
            for each in self.storages
        ]

    def _number(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._numbers:
            self._numbers[storage._cdata] = len(self.storages)
            self.storages.append(storage)
        return self._numbers[storage._cdata]

    def save(self, views: Views) -> SavedViews:
        if isinstance(views, Poison):
            return SavedPoison(views.failure, views.size_bytes)
        if isinstance(views, Auxiliary):
            ((expected, tensor),) = views.items()
            place = None
            if tensor is not None:
                place = self._number(tensor), tensor.storage_offset(), layout_of(tensor)
            return SavedAuxiliary(expected.record, self._backend.devices.index(views.device), place)
        return self._number(next(iter(views.values()))) if views else None

    def restore(self, saved: SavedViews) -> Views:
        if isinstance(saved, SavedPoison):
            return Poison(saved.failure, saved.size_bytes)
        if isinstance(saved, SavedAuxiliary):
            tensor = None
            if saved.tensor:
                number, offset, layout = saved.tensor
                tensor = self._empty(number, DTYPES[layout.dtype])
                tensor.set_(self.storages[number], offset, layout.sizes, layout.strides)
            return Auxiliary(intern_layout(saved.expected), tensor, self._device(saved.device))
        if saved is None:
            return {}
        return {None: self._empty(saved, torch.uint8).set_(self.storages[saved])}

    def _empty(self, number: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, dtype=dtype, device=self.storages[number].device)

    def save_all(self, slots: Mapping[int, Views]) -> dict[int, SavedViews]:
        return {slot: self.save(views) for slot, views in slots.items()}

    def restore_all(self, saved: Mapping[int, SavedViews]) -> dict[int, Views]:
        return {slot: self.restore(views) for slot, views in saved.items()}
