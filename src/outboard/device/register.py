"""Make "rgpu" a PyTorch device. Nothing here connects."""

import functools
import os

import torch

from outboard.device import callbacks, compiling, distributed, triton
from outboard.device.api import module as api
from outboard.device.core import core
from outboard.device.kernels.table import register_kernels
from outboard.device.patches import (
    autocast,
    capturing,
    lazy_reads,
    local_backward,
    model_state,
    moving,
    printing,
    profiling,
    reading_ahead,
    saving,
    sending,
    uncaught,
    weights,
)
from outboard.device.session import shutdown
from outboard.errors import Unsupported
from outboard.pytorch import internals

_PARTS = (
    *(saving, sending, autocast, capturing, compiling, distributed, triton),
    *(local_backward, model_state, moving, profiling, shutdown, weights),
    *(printing, reading_ahead, lazy_reads, uncaught),
)


@functools.cache
def register_device() -> None:
    taken_by = internals.added_device_name()
    if taken_by != "privateuseone":
        raise Unsupported(
            f"PyTorch allows one added device in a process, and {taken_by!r} is already there.",
            "Use rgpu in a process that does not import that device's package.",
        )
    torch.utils.rename_privateuse1_backend("rgpu")
    core.install(callbacks)
    register_kernels()
    internals.register_device_module("rgpu", api)
    torch.utils.generate_methods_for_privateuse1_backend()
    for part in _PARTS:
        part.install()
    # transformers would otherwise download native GPU kernels, and launch them on this machine.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
