"""The test mode: the CPU, standing in for one GPU or several."""

import contextlib
import ctypes
import functools
import mmap
import resource
import struct
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from outboard.server.backends import synced_batch_norm
from outboard.server.backends.base import Fill, memory_at, set_state, try_allocating
from outboard.wire.messages import MemoryUse

_HUGE_PAGE_BYTES = 2 << 20
_WORKSPACE_BYTES = 96 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc.
_CUDA_STATE = struct.Struct("<QQ")  # A seed and an offset.


@functools.cache
def _add_cudas_kernels() -> torch.library.Library:
    """Mixture-of-experts layers count tokens with histc, of integers if the device is cuda."""
    native = torch.library.get_kernel("aten::histc", "CPU")

    def histc(keys: Any, x: torch.Tensor, *rest: Any) -> Any:
        counted = x if x.is_floating_point() or x.dtype == torch.bool else x.double()
        return native.call_boxed(keys, counted, *rest).to(x.dtype)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("histc", histc, "CPU", with_keyset=True)
    for name, kernel in synced_batch_norm.KERNELS.items():
        library.impl(name, kernel, "CPU")
    return library


class CpuBackend:
    is_capturing = False

    def __init__(self, count: int, memory_fraction: float | None) -> None:
        self.devices: Sequence[torch.device] = [torch.device("cpu")] * count
        self.default_generators: Sequence[torch.Generator] = [
            torch.default_generator,
            *(torch.Generator() for _ in range(count - 1)),
        ]
        self._libc = ctypes.CDLL(None)
        self._process = psutil.Process()
        self._total_bytes = psutil.virtual_memory().total
        self._fraction = memory_fraction or 1.0
        self._shares = [self._fraction] * count
        _add_cudas_kernels()
        if memory_fraction is None and hasattr(self._libc, "malloc_trim"):
            # Keep freed blocks for the next step, as CUDA's allocator does, until idle.
            self._libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        if memory_fraction is not None:
            # `reserve` holds tensors to the limit. This stops what it cannot foresee, with room
            # above it for kernels' workspaces and for Python.
            torch.ones(1 << 20).sum()  # Starts the thread pool, whose stacks count as data.
            in_use = getattr(self._process.memory_info(), "data", 0)
            ceiling = in_use + count * int(self._fraction * self._total_bytes) + _WORKSPACE_BYTES
            with contextlib.suppress(ValueError):  # A lower limit is already in force.
                resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))

    def device(self, index: int) -> torch.device:
        return self.devices[index]

    def bind(self, index: int, function: Callable[..., Any]) -> Callable[..., Any]:
        if index == 0:
            return function
        own, shared = self.default_generators[index], torch.default_generator

        def with_own_generator(*arguments: Any, **keywords: Any) -> Any:
            if any(value is own for value in (*arguments, *keywords.values())):
                return function(*arguments, **keywords)
            kept = shared.get_state()
            shared.set_state(own.get_state())
            try:
                return function(*arguments, **keywords)
            finally:
                own.set_state(shared.get_state())
                shared.set_state(kept)

        return with_own_generator

    def synchronize(self) -> None:
        pass

    def capture(self, index: int, run: Any, generators: Any, shares_with: Any) -> None:
        return None

    def configure_allocator(self, settings: str) -> None:
        pass

    def restore(self, generator: torch.Generator, state: bytes) -> int:
        if len(state) != _CUDA_STATE.size:
            return set_state(generator, state)
        # From a checkpoint of a real GPU. Its numbers cannot be had here, but they can repeat.
        seed, offset = _CUDA_STATE.unpack(state)
        generator.manual_seed((seed + offset) % 2**64)
        return int(seed)

    def record(self, index: int) -> float:
        return time.perf_counter()

    def elapsed_ms(self, start: float, end: float) -> float:
        return 1000 * (end - start)

    def memory(self, index: int, action: str) -> MemoryUse:
        if action == "empty_cache":
            self.release_free_memory()
        return MemoryUse(None, self._budget_of(self._shares[index]), self._total_bytes)

    def limit_memory(self, index: int, fraction: float | None) -> float:
        if fraction is not None:
            self._shares[index] = min(fraction, self._fraction)
        return self._shares[index]

    def budget_bytes(self) -> int:
        return self._budget_of(min(self._shares))

    def _budget_of(self, share: float) -> int:
        within_reach = psutil.virtual_memory().available + self._process.memory_info().rss
        return min(int(share * self._total_bytes), within_reach)

    def reserve(self, index: int, sizes_bytes: Sequence[int], live_bytes: int) -> int:
        free_bytes = self._budget_of(self._shares[index]) - live_bytes
        if sum(sizes_bytes) > free_bytes:
            raise MemoryError(
                f"tried to allocate {sum(sizes_bytes) >> 20} MiB, with {live_bytes >> 20} MiB in "
                f"use and {max(free_bytes, 0) >> 20} MiB free"
            )
        try_allocating(sizes_bytes, self.device(index))
        return free_bytes - sum(sizes_bytes)

    def holders(self) -> str:
        return ""

    def release_free_memory(self) -> None:
        if hasattr(self._libc, "malloc_trim"):
            self._libc.malloc_trim(0)  # Or freed tensors of under 32 MB stay with the process.

    def expect_upload(self, storage: torch.UntypedStorage) -> None:
        """Ask for huge pages: faulting in small ones takes longer than receiving the data."""
        first = -(-storage.data_ptr() // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
        size = (storage.data_ptr() + storage.nbytes() - first) // _HUGE_PAGE_BYTES
        if size > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
            span = ctypes.c_void_p(first), ctypes.c_size_t(size * _HUGE_PAGE_BYTES)
            self._libc.madvise(*span, mmap.MADV_HUGEPAGE)

    def store(self, storage: torch.UntypedStorage, offset: int, size: int, fill: Fill) -> None:
        fill(self.load(storage, offset, size))

    def load(self, storage: torch.UntypedStorage, offset: int, size: int) -> memoryview:
        return memory_at(storage.data_ptr() + offset, size)
