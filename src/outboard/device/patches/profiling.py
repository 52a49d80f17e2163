"""Give the profiler the device's times. It would otherwise look for a Kineto plug-in."""

import functools
from typing import Any

from outboard.pytorch import internals, patching


def install() -> None:
    start = patching.original("torch.autograd.profiler:profile.__init__")

    @functools.wraps(start)
    def start_with_events(self: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("use_device") == "rgpu":
            keywords["use_cpu"] = True  # The device's marks are made around the CPU's records.
        start(self, *arguments, **keywords)
        if getattr(self, "use_device", None) == "rgpu":
            self.profiler_kind = internals.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK

    patching.put("torch.autograd.profiler:profile.__init__", start_with_events)
