"""What takes a device by name: mixed precision, the profiler, `torch.accelerator`."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity

from outboard.device.alias.callers import replace, replace_by_caller, translate_arguments_of
from outboard.device.api import module as api
from outboard.device.core import core
from outboard.device.session.visible import count
from outboard.pytorch import patching


def _install_mixed_precision() -> None:
    replace("torch.cuda.amp.common:amp_definitely_not_available", lambda: False)
    start = patching.original("torch.amp:GradScaler.__init__")

    def start_scaler(self: Any, *arguments: Any, **keywords: Any) -> None:
        start(self, *arguments, **keywords)
        if self._device == "cuda":
            self._device = "rgpu"

    replace("torch.amp:GradScaler.__init__", start_scaler)


def _install_profiler() -> None:
    start = patching.original("torch.autograd.profiler:profile.__init__")

    def start_profile(self: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.pop("use_cuda", False) or keywords.get("use_device") == "cuda":
            keywords["use_device"] = "rgpu"
        start(self, *arguments, **keywords)

    replace("torch.autograd.profiler:profile.__init__", start_profile)
    # What a profile records when it is given no activities.
    replace(
        "torch.profiler.profiler:supported_activities",
        lambda: {ProfilerActivity.CPU, ProfilerActivity.CUDA},
    )


def _install_accelerator() -> None:
    current = torch.accelerator.current_accelerator

    def shown(check_available: bool = False) -> Any:
        return torch.device("cuda") if core.shows_cuda() else current(check_available)

    replace_by_caller("torch.accelerator:current_accelerator", shown)
    replace_by_caller("torch.accelerator:device_count", count)
    offered = api.device_count  # fork_rng would take all of the server's, and warn of that.
    replace_by_caller(
        "torch:rgpu.device_count", offered, lambda: count() if core.shows_cuda() else offered()
    )
    for module in ("torch.accelerator", "torch.accelerator.memory"):
        translate_arguments_of(f"{module}:_get_device_index")


def install() -> None:
    _install_mixed_precision()
    _install_profiler()
    _install_accelerator()
