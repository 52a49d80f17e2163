"""`torch.cuda`, answered by `torch.rgpu`."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from outboard.device import session
from outboard.device.alias.callers import by_caller, replace, replace_by_caller
from outboard.device.api import module as api
from outboard.device.api import reports
from outboard.device.core import core
from outboard.device.session.visible import count
from outboard.errors import Unsupported
from outboard.pytorch import patching

_HOMES = ("torch.cuda", "torch.cuda.memory", "torch.cuda.random", "torch.cuda.graphs")
_OLD_NAMES = {
    "memory_cached": api.memory_reserved,
    "max_memory_cached": api.max_memory_reserved,
    "reset_max_memory_allocated": api.reset_peak_memory_stats,
    "reset_max_memory_cached": api.reset_peak_memory_stats,
}
# No memory is shared between processes, so there is none to collect.
_NOTHING_TO_DO = ("_lazy_init", "ipc_collect")
# PyTorch's own work as they are. Any other function or class that we do not answer is refused.
_LEFT_ALONE = {
    *("is_available", "is_initialized"),
    *("CudaError", "DeferredCudaCallError", "cudaStatus"),
}
# These need CUDA in the program's own process.
_REFUSED_MODULES = ("tunable", "nccl", "gds", "green_contexts", "graph_annotations")


def _put_in(homes: Sequence[str], name: str, value: Any) -> None:
    """A public name that this torch lacks needs no answer. A private one has a row of its own."""
    for target in (f"{home}:{name}" for home in homes):
        if patching.exists(target) or target in patching.TARGETS:
            (patching.put if isinstance(value, type) else replace)(target, value)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _refuse(name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        f"torch.cuda.{name} does not work on a remote GPU.",
        "Leave it out, or run the program there with `outboard run --on-host`.",
    )


def _refuse_in(module: Any, names: Any, prefix: str = "") -> None:
    for name in names:
        value, refusal = getattr(module, name), functools.partial(_refuse, prefix + name)
        put = functools.partial(_put_in, (module.__name__,) if prefix else _HOMES, name)
        if inspect.isclass(value):
            put(type(name, (), {"__init__": refusal, "create": refusal}))
        elif callable(value):
            put(refusal)


def _public_names(module: Any) -> set[str]:
    """In torch 2.11, `green_contexts` has no `__all__`."""
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return set(getattr(module, "__all__", None) or (n for n in own if not n.startswith("_")))


def _refuse_the_rest(answered: set[str]) -> None:
    """So a name that a later PyTorch adds cannot reach a driver that is not there."""
    known = answered | _LEFT_ALONE
    for home in (torch.cuda, torch.cuda.graphs):
        names = (name for name in home.__all__ if not name.endswith(("Storage", "Tensor")))
        _refuse_in(home, [name for name in names if name not in known])
    for name in _REFUSED_MODULES:
        if module := getattr(torch.cuda, name, None):
            _refuse_in(module, _public_names(module) - {"is_available"}, f"{name}.")
    # Libraries make these as they are imported.
    replace(
        "torch.cuda.jiterator:_JittedFunction.__call__", functools.partial(_refuse, "jiterator")
    )


class _Ranges(threading.local):
    """NVTX's marks are for Nsight. As without it, they only count their nesting."""

    depth = 0

    def push(self, msg: Any) -> int:
        self.depth += 1
        return self.depth - 1

    def pop(self) -> int:
        self.depth -= 1
        return self.depth


def _install_nsight() -> None:
    ranges, numbers = _Ranges(), itertools.count(1)
    replace("torch.cuda.nvtx:range_push", ranges.push)
    replace("torch.cuda.nvtx:range_pop", ranges.pop)
    replace("torch.cuda.nvtx:range_start", lambda msg: next(numbers))
    for name in ("range_end", "mark"):
        replace(f"torch.cuda.nvtx:{name}", _nothing)
    for name in ("start", "stop"):
        replace(f"torch.cuda.profiler:{name}", _nothing)
    replace("torch.cuda.profiler:profile", contextlib.nullcontext)


def _install_fft_plans() -> None:
    cache = "torch.backends.cuda:cuFFTPlanCache"
    fields = vars(patching.original(cache))
    size, most = fields["size"], fields["max_size"]
    size.getter = functools.partial(reports.ask, "fft_plans")
    most.getter = functools.partial(reports.ask, "most_fft_plans")
    most.setter = functools.partial(reports.ask, "limit_fft_plans")
    patching.put(f"{cache}.clear", lambda self: reports.ask("clear_fft_plans", self.device_index))


def _checked(device: Any) -> Any:
    """Hold a bare index to the number of GPUs that the program sees."""
    return torch.device("cuda", device) if isinstance(device, int) and device >= 0 else device


class _Device(api.device):
    def __init__(self, device: Any) -> None:
        super().__init__(_checked(device))


def _exchange_device(index: int) -> int:
    """Compiled code enters and leaves `torch.cuda.device` by this."""
    before = api.current_device()
    api.set_device(_checked(index))
    return before


def _install_versions() -> None:
    """A CPU-only torch has no versions of its own to give, and libraries then refuse TF32."""
    cudnn = "torch.backends.cudnn:m"  # The module itself, behind its proxy.
    replace_by_caller(f"{cudnn}.is_available", lambda: True)
    replace_by_caller(f"{cudnn}.version", lambda: session.current().device.cudnn_version)
    replace_by_caller("torch.backends.cuda:is_built", lambda: True)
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
    replace_by_caller("torch.cuda:is_available", lambda: True, lambda: False)
    replace_by_caller("torch.cuda:is_initialized", api.is_initialized, lambda: False)
    answers: dict[str, Any] = {name: getattr(api, name) for name in api.__all__} | _OLD_NAMES
    del answers["is_available"], answers["is_initialized"]
    answers |= dict.fromkeys(_NOTHING_TO_DO, _nothing)
    answers |= reports.CALLS
    answers |= {
        "device": _Device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "set_device": lambda device: api.set_device(_checked(device)),
        "device_count": count,
        "get_rng_state_all": lambda: [api.get_rng_state(index) for index in range(count())],
        "is_tf32_supported": lambda: api.get_device_capability()[0] >= 8,
        "can_device_access_peer": lambda device, peer_device: False,
        "get_arch_list": lambda: ["sm_{}{}".format(*api.get_device_capability())],
    }
    for name, answer in answers.items():
        _put_in(_HOMES, name, answer)
    _refuse_the_rest(set(answers))
    replace("torch.cuda.nccl:version", lambda: tuple(reports.ask("nccl_version")))
    patching.put("torch.cuda.streams:Stream", api.Stream)
    patching.put("torch.cuda.streams:Event", api.Event)
    patching.put("torch.cuda:default_generators", tuple(map(core.default_generator, range(gpus))))
    _install_nsight()
    _install_fft_plans()
    replace("torch._C:_cuda_clearCublasWorkspaces", _nothing)
    replace("torch._C:_cuda_isInBadFork", lambda: False)
    _install_versions()
