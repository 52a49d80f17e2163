"""What libraries ask Triton's driver, answered for the server's GPU."""

import types
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from outboard.device.api import module as api
from outboard.device.core import core
from outboard.errors import ON_HOST

_CACHE_BYTES = 256 << 20  # As Triton's own.
_PROPERTIES = {
    "max_shared_mem": "shared_memory_per_block_optin",
    "max_num_regs": "regs_per_multiprocessor",
    "multiprocessor_count": "multi_processor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
}


def _properties(index: int) -> dict[str, int]:
    found = api.get_device_properties(index)
    return {name: getattr(found, ours, 0) for name, ours in _PROPERTIES.items()}


class RemoteDriver:
    utils = types.SimpleNamespace(get_device_properties=_properties)
    get_current_device = staticmethod(api.current_device)
    set_current_device = staticmethod(api.set_device)
    get_device_capability = staticmethod(api.get_device_capability)

    def is_active(self) -> bool:
        return True

    def get_current_stream(self, index: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        major, minor = api.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda" if core.shows_cuda() else "rgpu", api.current_device())

    def get_device_interface(self) -> Any:
        return api

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(_CACHE_BYTES, dtype=torch.uint8, device="rgpu")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Triton's driver has no {name} for a remote GPU. {ON_HOST}")
