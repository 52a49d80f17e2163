"""The cuda alias: under `outboard run`, "cuda" means the remote GPU.

The core translates devices in the dispatcher. These modules cover what PyTorch does in Python.
"""

from outboard.device.alias import (
    cuda_module,
    helpers,
    parallel,
    scripts,
    storages,
    tensors,
    tracing,
    visible,
)
from outboard.device.core import core
from outboard.device.register import register_device
from outboard.wire.plans import MAX_DEVICES


def install(gpus: int) -> None:
    gpus = min(gpus, MAX_DEVICES)
    register_device()
    core.alias_cuda(gpus)
    count = visible.install(gpus).count
    cuda_module.install(gpus, count)
    helpers.install(count)
    parallel.install(count)
    scripts.install()
    storages.install()
    tensors.install()
    tracing.install()
