"""The calls of `torch.cuda` that only report on the GPU or limit its use. The server answers."""

import collections
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from outboard.device import session
from outboard.device.api.devices import DeviceLike, index_of
from outboard.device.api.memory import memory_stats
from outboard.device.core import core
from outboard.wire import messages

_SYNC_DEBUG_MODES = ("default", "warn", "error")


def ask(name: str, device: DeviceLike = None, number: int | None = None) -> Any:
    return session.ask(messages.CudaCall(name, number, index_of(device)))


def _answered_by_the_server(name: str) -> Callable[..., Any]:
    return lambda device=None: ask(name, device)


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Limit this session's share of the GPU. It never rises above the server's own limit."""
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    session.ask(messages.LimitMemory(float(fraction), index_of(device)))
    core.forget_what_fitted()


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return float(session.ask(messages.LimitMemory(None, index_of(device))))


def _set_sync_debug_mode(debug_mode: int | str) -> None:
    if debug_mode not in (*_SYNC_DEBUG_MODES, *range(len(_SYNC_DEBUG_MODES))):
        raise RuntimeError(
            "invalid value of debug_mode, expected one of `default`, `warn`, `error`"
        )
    named = isinstance(debug_mode, str)
    core.set_sync_debug_mode(_SYNC_DEBUG_MODES.index(debug_mode) if named else debug_mode)  # type: ignore[arg-type]


def _flattened(nested: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _nested_memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, value in memory_stats(device).items():
        *groups, name = path.split(".")
        group = nested
        for each in groups:
            group = group.setdefault(each, {})
        group[name] = value
    return nested


def _record_history(
    enabled: Any = "all", *_: Any, max_entries: int = sys.maxsize, **__: Any
) -> None:
    entries = 1 if enabled == "state" else max_entries
    ask("record_history", number=entries if enabled else 0)


def _snapshot(device: DeviceLike = None, *_: Any, **__: Any) -> Any:
    return msgspec.msgpack.decode(zlib.decompress(ask("snapshot", device)))


def _dump_snapshot(filename: Any = "dump_snapshot.pickle", *_: Any, **__: Any) -> None:
    snapshot = _snapshot()
    with open(filename, "wb") as file:
        pickle.dump(snapshot, file)


_PASSED_ON = (
    *("utilization", "memory_usage", "device_memory_used", "list_gpu_processes"),
    *("temperature", "power_draw", "clock_rate", "get_allocator_backend", "get_gencode_flags"),
    "host_memory_stats_as_nested_dict",
    *("reset_accumulated_host_memory_stats", "reset_peak_host_memory_stats"),
)
CALLS: dict[str, Callable[..., Any]] = {
    **{name: _answered_by_the_server(name) for name in _PASSED_ON},
    "set_per_process_memory_fraction": set_per_process_memory_fraction,
    "get_per_process_memory_fraction": get_per_process_memory_fraction,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: core.sync_debug_mode(),
    "memory_stats_as_nested_dict": _nested_memory_stats,
    "host_memory_stats": lambda: collections.OrderedDict(
        sorted(_flattened(ask("host_memory_stats_as_nested_dict")))
    ),
    "memory_snapshot": lambda *_, **__: _snapshot()["segments"],
    "_record_memory_history": _record_history,
    "_snapshot": _snapshot,
    "_dump_snapshot": _dump_snapshot,
    "_sleep": lambda cycles: ask("sleep", number=int(cycles)),
}
