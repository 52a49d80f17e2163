"""The calls of `torch.cuda` that only report on a device or tune it. A client may name no other."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import psutil
import torch

from outboard.pytorch import internals
from outboard.wire import messages

MAX_HISTORY_ENTRIES = 1_000_000
MAX_SNAPSHOT_BYTES = 8 << 20  # Compressed.
_CYCLES_PER_SECOND = 1e9

Call = Callable[[torch.device, Any], Any]  # Takes the command's number, if it has one.

_READINGS = ("utilization", "memory_usage", "device_memory_used")
_SENSORS = ("temperature", "power_draw", "clock_rate")
_OF_THE_PROCESS = (
    *("get_allocator_backend", "get_gencode_flags", "host_memory_stats_as_nested_dict"),
    *("reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats"),
)


def _packed(snapshot: Any) -> bytes:
    data = zlib.compress(messages.encode(snapshot), 1)
    if len(data) > MAX_SNAPSHOT_BYTES:
        raise ValueError(
            f"the memory snapshot is over {MAX_SNAPSHOT_BYTES >> 20} MB. Record fewer max_entries."
        )
    return data


def _record_history(device: torch.device, entries: int) -> None:
    """With no stacks: they would be the server's own."""
    entries = min(entries, MAX_HISTORY_ENTRIES)
    internals.record_memory_history("all" if entries else None, None, max_entries=entries)


def _sleep(device: torch.device, cycles: int) -> None:
    with torch.cuda.device(device):
        internals.cuda_sleep(cycles)


def _call_of(name: str, takes_device: bool) -> Call:
    return lambda device, _: getattr(torch.cuda, name)(*[device] * takes_device)


_ON_CUDA: dict[str, Call] = {
    **{name: _call_of(name, True) for name in (*_READINGS, *_SENSORS, "list_gpu_processes")},
    **{name: _call_of(name, False) for name in _OF_THE_PROCESS},
    "nccl_version": lambda *_: torch.cuda.nccl.version(),
    "record_history": _record_history,
    "snapshot": lambda device, _: _packed(internals.memory_snapshot(device)),
    "sleep": _sleep,
    "fft_plans": lambda device, _: internals.fft_plans(device.index),
    "most_fft_plans": lambda device, _: internals.most_fft_plans(device.index),
    "limit_fft_plans": lambda device, n: internals.limit_fft_plans(device.index, n),
    "clear_fft_plans": lambda device, _: internals.clear_fft_plans(device.index),
}
# The test mode has no sensors, no caching allocator, no NCCL and no plans for FFTs.
_ON_CPU: dict[str, Call] = {
    **dict.fromkeys(_ON_CUDA, lambda *_: None),
    **dict.fromkeys((*_SENSORS, "memory_usage", "fft_plans", "most_fft_plans"), lambda *_: 0),
    "utilization": lambda *_: round(psutil.cpu_percent()),
    "device_memory_used": lambda *_: psutil.virtual_memory().used,
    "list_gpu_processes": lambda *_: "CPU (test mode): no GPU has processes",
    "get_allocator_backend": lambda *_: "native",
    "get_gencode_flags": lambda *_: "",
    "host_memory_stats_as_nested_dict": lambda *_: {},
    "nccl_version": lambda *_: (0, 0, 0),
    "snapshot": lambda *_: _packed({"segments": [], "device_traces": [[]]}),
    "sleep": lambda _, cycles: time.sleep(cycles / _CYCLES_PER_SECOND),
}


def perform(command: messages.CudaCall, device: torch.device) -> Any:
    calls = _ON_CUDA if device.type == "cuda" else _ON_CPU
    return calls[command.name](device, command.number)
