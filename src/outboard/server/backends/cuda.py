"""Real GPUs. A context takes memory, so one beyond the first is touched only once it is used."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from outboard.diagnose.serving import who_holds_memory
from outboard.pytorch import internals
from outboard.server.backends.base import DeviceGraph, Fill, memory_at, set_state, try_allocating
from outboard.server.backends.cuda_graphs import GraphMaker
from outboard.wire.frames import CHUNK_BYTES
from outboard.wire.messages import MemoryUse

_STAGING_BUFFERS = 64
_HOLDERS_SECONDS = 2  # Many operations may fail in a row, and asking takes a process.


class CudaBackend:
    """Uploads pass through a ring of pinned buffers, so they never wait for earlier kernels."""

    def __init__(self, devices: Sequence[torch.device], memory_fraction: float | None) -> None:
        self.devices, self._fraction = devices, memory_fraction
        self._shares = dict.fromkeys(devices, memory_fraction or 1.0)
        self._in_use: list[torch.device] = []
        self._graph_makers: dict[torch.device, GraphMaker] = {}
        self.is_capturing = False
        self._holders, self._holders_read_at = "", float("-inf")
        torch.cuda.set_device(devices[0])
        torch.cuda.init()
        self.device(0)
        self.default_generators: Sequence[torch.Generator] = [
            torch.cuda.default_generators[device.index] for device in devices
        ]
        pinned = torch.empty(_STAGING_BUFFERS, CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
        self._incoming = collections.deque((buffer, torch.cuda.Event()) for buffer in pinned)
        scalar = torch.empty(8, dtype=torch.uint8, pin_memory=True)
        self._for_scalars = {
            size: (scalar[:size], scalar[:size].numpy().data) for size in (1, 2, 4, 8)
        }
        self._windows: dict[torch.device, tuple[torch.Tensor, torch.UntypedStorage]] = {}

    def device(self, index: int) -> torch.device:
        device = self.devices[index]
        if device not in self._in_use:
            if self._fraction is not None:
                torch.cuda.set_per_process_memory_fraction(self._fraction, device)
            self._in_use.append(device)
        return device

    def bind(self, index: int, function: Callable[..., Any]) -> Callable[..., Any]:
        if index == 0:
            return function
        device = self.device(index)

        def on_device(*arguments: Any, **keywords: Any) -> Any:
            with torch.cuda.device(device):
                return function(*arguments, **keywords)

        return on_device

    def synchronize(self) -> None:
        for device in self._in_use:
            torch.cuda.synchronize(device)

    def capture(
        self,
        index: int,
        run: Callable[[], None],
        generators: Sequence[torch.Generator],
        shares_with: DeviceGraph | None,
    ) -> DeviceGraph:
        device = self.device(index)
        if device not in self._graph_makers:
            self._graph_makers[device] = GraphMaker(device)
        self.is_capturing = True
        try:
            return self._graph_makers[device].capture(run, generators, shares_with)
        finally:
            self.is_capturing = False

    def configure_allocator(self, settings: str) -> str | None:
        try:
            internals.set_allocator_settings(settings)
        except (RuntimeError, ValueError, IndexError) as error:
            return str(error).strip().partition("\n")[0]
        return None

    def restore(self, generator: torch.Generator, state: bytes) -> int:
        return set_state(generator, state)

    def record(self, index: int) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device(index)))
        return event

    def elapsed_ms(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end))

    def memory(self, index: int, action: str) -> MemoryUse:
        device = self.device(index)
        if action == "empty_cache":
            torch.cuda.empty_cache()
        elif action == "reset_peak":
            torch.cuda.reset_peak_memory_stats(device)
        elif action == "reset_accumulated":
            torch.cuda.reset_accumulated_memory_stats(device)
        stats = {name: n for name, n in torch.cuda.memory_stats(device).items() if type(n) is int}
        unused = self._budget_of(device) - torch.cuda.memory_reserved(device)
        return MemoryUse(stats, max(unused, 0), torch.cuda.mem_get_info(device)[1])

    def limit_memory(self, index: int, fraction: float | None) -> float:
        device = self.device(index)
        if fraction is not None:
            self._shares[device] = min(fraction, self._fraction or 1.0)
            torch.cuda.set_per_process_memory_fraction(self._shares[device], device)
        return self._shares[device]

    def budget_bytes(self) -> int:
        return min(map(self._budget_for_tensors, self._in_use))

    def _budget_for_tensors(self, device: torch.device) -> int:
        maker = self._graph_makers.get(device)
        return max(self._budget_of(device) - (maker.idle_bytes() if maker else 0), 0)

    def _budget_of(self, device: torch.device) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        within_reach = free_bytes + torch.cuda.memory_reserved(device)
        return min(int(self._shares[device] * total_bytes), within_reach)

    def reserve(self, index: int, sizes_bytes: Sequence[int], live_bytes: int) -> int:
        device = self.device(index)
        try_allocating(sizes_bytes, device)  # The allocator keeps the blocks for the call.
        in_use = torch.cuda.memory_allocated(device) + sum(sizes_bytes)
        return max(self._budget_for_tensors(device) - in_use, 0)

    def holders(self) -> str:
        if time.monotonic() - self._holders_read_at > _HOLDERS_SECONDS:
            uuids = (f"GPU-{torch.cuda.get_device_properties(d).uuid}" for d in self._in_use)
            self._holders = " ".join(map(who_holds_memory, uuids)).strip()
            self._holders_read_at = time.monotonic()
        return self._holders

    def release_free_memory(self) -> None:
        pass

    def expect_upload(self, storage: torch.UntypedStorage) -> None:
        pass

    def store(self, storage: torch.UntypedStorage, offset: int, size: int, fill: Fill) -> None:
        buffer, copied = self._incoming[0]
        copied.synchronize()
        fill(memory_at(buffer.data_ptr(), size))
        window, nothing = self._window_on(storage.device)
        window.set_(storage, offset, (size,), (1,)).copy_(buffer[:size], non_blocking=True)
        window.set_(nothing, 0, (0,), (1,))
        self._incoming[0] = buffer, torch.cuda.current_stream(storage.device).record_event()
        self._incoming.rotate()

    def load(self, storage: torch.UntypedStorage, offset: int, size: int) -> memoryview:
        if size in self._for_scalars:
            staged, data = self._for_scalars[size]
        else:
            staged = torch.empty(size, dtype=torch.uint8, pin_memory=True)  # From PyTorch's pool.
            data = staged.numpy().data
        window, nothing = self._window_on(storage.device)
        staged.copy_(window.set_(storage, offset, (size,), (1,)))
        window.set_(nothing, 0, (0,), (1,))
        return memoryview(bytes(data)) if size in self._for_scalars else data

    def _window_on(self, device: torch.device) -> tuple[torch.Tensor, torch.UntypedStorage]:
        """A tensor to point at some bytes for a moment, and its own storage to point back at."""
        if device not in self._windows:
            window = torch.empty(0, dtype=torch.uint8, device=device)
            self._windows[device] = window, window.untyped_storage()
        return self._windows[device]
