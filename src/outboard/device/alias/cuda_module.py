"""`torch.cuda`, answered by `torch.rgpu`."""

import contextlib
import functools
from typing import Any, NoReturn

import torch

from outboard.device import api, session
from outboard.device.alias.callers import by_caller, replace, replace_by_caller
from outboard.device.core import core
from outboard.errors import Unsupported

_HOMES = (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.graphs)
_OLD_NAMES = {
    "memory_cached": api.memory_reserved,
    "max_memory_cached": api.max_memory_reserved,
    "reset_max_memory_allocated": api.reset_peak_memory_stats,
    "reset_max_memory_cached": api.reset_peak_memory_stats,
}
# They tune or tidy what only the server has.
_NOTHING_TO_DO = ("_lazy_init", "ipc_collect", "set_sync_debug_mode", "_sleep")
_UNSUPPORTED = (
    *("cudart", "current_blas_handle"),
    *("memory_snapshot", "_snapshot", "_record_memory_history", "_dump_snapshot"),
    *("set_per_process_memory_fraction", "caching_allocator_alloc", "list_gpu_processes"),
    *("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw"),
    "clock_rate",
)
_UNSUPPORTED_CLASSES = ("MemPool", "ExternalStream")


def _put(name: str, value: Any) -> None:
    for home in _HOMES:
        if hasattr(home, name):
            (setattr if isinstance(value, type) else replace)(home, name, value)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _refuse(name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        f"torch.cuda.{name} does not work on a remote GPU.",
        "Leave it out, or run the program on the GPU's own host.",
    )


def _checked(device: Any) -> Any:
    """Hold a bare index to the number of GPUs that the program sees."""
    return torch.device("cuda", device) if isinstance(device, int) and device >= 0 else device


class _Device(api.device):
    def __init__(self, device: Any) -> None:
        super().__init__(_checked(device))


def _install_versions() -> None:
    """A CPU-only torch has no versions of its own to give, and libraries then refuse TF32."""
    cudnn = vars(torch.backends.cudnn)["m"]  # The module itself, behind its proxy.
    replace_by_caller(cudnn, "is_available", lambda: True)
    replace_by_caller(cudnn, "version", lambda: session.current().device.cudnn_version)
    replace_by_caller(torch.backends.cuda, "is_built", lambda: True)
    if torch.version.cuda is not None:
        return

    def look_up(version: Any, name: str) -> Any:
        if name != "cuda":
            raise AttributeError(f"module 'torch.version' has no attribute {name!r}")
        return version()

    del torch.version.cuda
    vars(torch.version)["__getattr__"] = by_caller(
        functools.partial(look_up, lambda: session.current().device.cuda_version),
        functools.partial(look_up, lambda: None),
    )


def install(gpus: int) -> None:
    # Never False for want of a server: the program would then train on the CPU without a word.
    replace_by_caller(torch.cuda, "is_available", lambda: True, lambda: False)
    replace_by_caller(torch.cuda, "is_initialized", api.is_initialized, lambda: False)
    answers: dict[str, Any] = {name: getattr(api, name) for name in api.__all__} | _OLD_NAMES
    del answers["is_available"], answers["is_initialized"]
    answers |= dict.fromkeys(_NOTHING_TO_DO, _nothing)
    answers |= {name: functools.partial(_refuse, name) for name in _UNSUPPORTED}
    for name in _UNSUPPORTED_CLASSES:
        answers[name] = type(name, (), {"__init__": functools.partial(_refuse, name)})
    answers |= {
        "device": _Device,
        "set_device": lambda device: api.set_device(_checked(device)),
        "device_count": lambda: gpus,
        "get_rng_state_all": lambda: [api.get_rng_state(index) for index in range(gpus)],
        "is_tf32_supported": lambda: api.get_device_capability()[0] >= 8,
        "can_device_access_peer": lambda device, peer_device: False,
        "get_arch_list": lambda: ["sm_{}{}".format(*api.get_device_capability())],
    }
    for name, answer in answers.items():
        _put(name, answer)
    torch.cuda.streams.Stream, torch.cuda.streams.Event = api.Stream, api.Event  # type: ignore
    torch.cuda.default_generators = tuple(map(core.default_generator, range(gpus)))  # type: ignore[assignment]
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace(torch.cuda.nvtx, name, _nothing)
    for name in ("start", "stop"):
        replace(torch.cuda.profiler, name, _nothing)
    replace(torch.cuda.profiler, "profile", contextlib.nullcontext)
    replace(torch._C, "_cuda_clearCublasWorkspaces", _nothing)
    replace(torch._C, "_cuda_isInBadFork", lambda: False)
    _install_versions()
