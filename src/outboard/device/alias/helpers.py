"""What takes a device by name: mixed precision, the profiler, `torch.accelerator`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from outboard.device.alias.callers import replace, replace_by_caller
from outboard.device.api import module as api
from outboard.device.api.devices import translate_call
from outboard.device.core import core


def translate_arguments_of(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = translate_call(arguments, keywords)
        return original(*arguments, **keywords)

    replace(owner, name, call)


def _install_mixed_precision() -> None:
    replace(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    start = torch.amp.GradScaler.__init__

    def start_scaler(self: Any, *arguments: Any, **keywords: Any) -> None:
        start(self, *arguments, **keywords)
        if self._device == "cuda":
            self._device = "rgpu"

    replace(torch.amp.GradScaler, "__init__", start_scaler)


def _install_profiler() -> None:
    profile: Any = torch.autograd.profiler.profile
    start = profile.__init__

    def start_profile(self: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.pop("use_cuda", False) or keywords.get("use_device") == "cuda":
            keywords["use_device"] = "rgpu"
        start(self, *arguments, **keywords)

    replace(profile, "__init__", start_profile)
    # What a profile records when it is given no activities.
    replace(
        torch.profiler.profiler,
        "supported_activities",
        lambda: {ProfilerActivity.CPU, ProfilerActivity.CUDA},
    )


def _install_accelerator(count: Callable[[], int]) -> None:
    current = torch.accelerator.current_accelerator

    def shown(check_available: bool = False) -> Any:
        return torch.device("cuda") if core.shows_cuda() else current(check_available)

    replace_by_caller(torch.accelerator, "current_accelerator", shown)
    replace_by_caller(torch.accelerator, "device_count", count)
    offered = api.device_count  # fork_rng would take all of the server's, and warn of that.
    replace_by_caller(
        api, "device_count", offered, lambda: count() if core.shows_cuda() else offered()
    )
    for module in (torch.accelerator, torch.accelerator.memory):
        translate_arguments_of(module, "_get_device_index")


def install(count: Callable[[], int]) -> None:
    _install_mixed_precision()
    _install_profiler()
    _install_accelerator(count)
