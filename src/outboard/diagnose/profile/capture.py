"""Runs inside the program: trace the optimizer steps that follow a few for warming up."""

import atexit
import contextlib
import os
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from outboard import settings
from outboard.diagnose.profile.shares import STEP, WARM_UP_STEPS
from outboard.pytorch import patching


class _Capture:
    def __init__(self, steps: int, folder: Path) -> None:
        self._last_step, self._folder = WARM_UP_STEPS + steps, folder
        self._optimizer, self._step, self._rank = 0, 0, 0
        self._profiler: Any = None
        self._mark: Any = None
        self._is_starting = self._has_made_way = False

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizer = self._optimizer or id(optimizer)  # A GAN has two for each step.
        if id(optimizer) != self._optimizer or self._step >= self._last_step:
            return
        self._step += 1
        if self._mark:
            self._mark.__exit__(None, None, None)
            self._mark = None
        if self._step == WARM_UP_STEPS:
            self._start()
        if self._step == self._last_step:
            self._finish()
        elif self._profiler:
            self._mark = torch.profiler.record_function(STEP).__enter__()

    def make_way(self) -> None:
        """A process can have only one profiler at work, and the program's own comes first."""
        if self._is_starting:
            return
        if not self._has_made_way and self._step < self._last_step:
            sys.stderr.write("outboard: The program profiles itself, so tracing ends here.\n")
        self._has_made_way = True
        if self._mark:
            self._mark.__exit__(None, None, None)
            self._mark = None
        self._finish()

    def _start(self) -> None:
        if self._has_made_way:
            return
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if is_distributed else 0
        with warnings.catch_warnings(action="ignore"):
            self._profiler = torch.profiler.profile(activities=activities)
            self._is_starting = True
            self._profiler.start()
            self._is_starting = False
        atexit.register(self._finish)  # The program may have fewer steps.

    def _finish(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            whole = min(self._step, self._last_step) - WARM_UP_STEPS
            name = f"{self._rank}-{whole}-{socket.gethostname()}-{os.getpid()}"
            with contextlib.suppress(OSError, RuntimeError):
                profiler.export_chrome_trace(str(self._folder / f"{name}.draft"))
                (self._folder / f"{name}.draft").rename(self._folder / f"{name}.json")


def install() -> None:
    steps, _, folder = settings.PROFILE.read().partition(" ")
    capture = _Capture(int(steps), Path(folder))
    register_optimizer_step_post_hook(capture.after_step)
    prepare = patching.original("torch.autograd.profiler:profile._prepare_trace")

    def prepare_alone(profiler: Any) -> None:
        capture.make_way()
        prepare(profiler)

    patching.put("torch.autograd.profiler:profile._prepare_trace", prepare_alone)
