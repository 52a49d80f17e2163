"""The memory figures of `torch.rgpu`. They are the server's own, for this session."""

import collections
import types
from typing import Literal

import torch

from outboard.device import session
from outboard.device.api.devices import DeviceLike, index_of
from outboard.device.core import core
from outboard.wire import messages

Action = Literal["measure", "empty_cache", "reset_peak", "reset_accumulated"]
_COUNTED = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_EVENTS = ("num_alloc_retries", "num_ooms")  # Of a caching allocator, which a CPU lacks.


def _use(action: Action, index: int) -> messages.MemoryUse:
    use = session.request(messages.Memory(action, index))
    assert isinstance(use, messages.MemoryUse)
    return use


def memory_figures(action: Action, index: int) -> dict[str, int]:
    """Act, then return the figures of torch.cuda.memory_stats. For a CPU, the client counts."""
    if not core.has_session():
        return {}
    index = index_of(index)
    if action == "reset_peak":
        core.reset_peak_bytes(index)
    elif action == "empty_cache":
        core.forget_what_fitted()  # A neighbour may now take what was given back.
    if (stats := _use(action, index).stats) is not None:
        return stats
    counts = dict(zip(("current", "peak"), core.live_bytes(index), strict=True))
    figures = {f"{name}.all.{kind}": n for name in _COUNTED for kind, n in counts.items()}
    return figures | dict.fromkeys(_EVENTS, 0)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the bytes that this session could still take, and the device's total."""
    index = index_of(device)
    use = _use("measure", index)
    counted = core.live_bytes(index)[0] if use.stats is None else 0
    return max(use.free_bytes - counted, 0), use.total_bytes


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return collections.OrderedDict(sorted(memory_figures("measure", index_of(device)).items()))


def memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: DeviceLike = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    memory_figures("reset_peak", index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    memory_figures("reset_accumulated", index_of(device))


def empty_cache() -> None:
    """Give the session's unused memory back to the server's other users."""
    memory_figures("empty_cache", core.current_index())


_CUDA_SUMMARY = torch.cuda.memory_summary


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """Return PyTorch's own table, over our figures."""
    stats = collections.defaultdict(int, dict.fromkeys(_EVENTS, 0) | memory_stats(device))
    names = {"memory_stats": lambda **_: stats, "_get_device_index": lambda index, **_: index}
    summary = types.FunctionType(_CUDA_SUMMARY.__code__, _CUDA_SUMMARY.__globals__ | names)
    return str(summary(index_of(device), abbreviated))
