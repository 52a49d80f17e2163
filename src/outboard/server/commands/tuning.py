"""The commands that measure or tune a device, and what of them must outlast parking."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import msgspec

from outboard.server.backends.base import Backend
from outboard.server.commands import cuda_calls
from outboard.wire import messages
from outboard.wire.plans import Record

Setting: TypeAlias = messages.ConfigureAllocator | messages.LimitMemory | messages.CudaCall
_LASTING_CALLS = ("record_history", "limit_fft_plans")


class SavedTuning(Record, frozen=True):
    settings: list[Setting]
    peaks: dict[int, dict[str, int]]


class Tuning:
    def __init__(self, backend: Backend, on_new_budget: Callable[[], None]) -> None:
        self._backend, self._on_new_budget = backend, on_new_budget
        self._settings: dict[Hashable, Setting] = {}
        self._earlier_peaks: dict[int, dict[str, int]] = {}  # By device, from before parking.

    def perform(self, command: Setting) -> messages.Done:
        value: Any
        match command:
            case messages.ConfigureAllocator():
                value = self._backend.configure_allocator(command.settings)
                self._settings["allocator"] = command
            case messages.LimitMemory():
                value = self._backend.limit_memory(command.device, command.fraction)
                if command.fraction is not None:
                    self._settings["limit", command.device] = command
                self._on_new_budget()
            case messages.CudaCall():
                value = cuda_calls.perform(command, self._backend.device(command.device))
                if command.name in _LASTING_CALLS:
                    self._settings[command.name, command.device] = command
        return messages.Done(value)

    def measure(self, command: messages.Memory) -> messages.MemoryUse:
        if command.action == "reset_peak":
            self._earlier_peaks.pop(command.device, None)
        use = self._backend.memory(command.device, command.action)
        if use.stats is None or not (peaks := self._earlier_peaks.get(command.device)):
            return use
        stats = {name: max(n, peaks.get(name, n)) for name, n in use.stats.items()}
        return msgspec.structs.replace(use, stats=stats)

    def save(self, devices: Iterable[int]) -> SavedTuning:
        peaks = dict(self._earlier_peaks)
        for device in devices:
            stats = self.measure(messages.Memory("measure", device)).stats or {}
            peaks[device] = {name: n for name, n in stats.items() if name.endswith(".peak")}
        return SavedTuning(list(self._settings.values()), peaks)

    def restore(self, saved: SavedTuning) -> None:
        self._earlier_peaks = saved.peaks
        for command in saved.settings:
            self.perform(command)
