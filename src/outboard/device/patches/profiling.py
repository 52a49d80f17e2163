"""Give the profiler the device's times. It would otherwise look for a Kineto plug-in."""

import functools
from typing import Any

import torch
from torch._C._profiler import ProfilerState


def install() -> None:
    profile: Any = torch.autograd.profiler.profile
    start = profile.__init__

    @functools.wraps(start)
    def start_with_events(self: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("use_device") == "rgpu":
            keywords["use_cpu"] = True  # The device's marks are made around the CPU's records.
        start(self, *arguments, **keywords)
        if getattr(self, "use_device", None) == "rgpu":
            self.profiler_kind = ProfilerState.KINETO_PRIVATEUSE1_FALLBACK

    profile.__init__ = start_with_events
