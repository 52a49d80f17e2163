"""The cuda alias: under `outboard run`, "cuda" means the remote GPU.

The core translates devices in the dispatcher. These modules cover what PyTorch does in Python.
"""

from outboard.device.alias import (
    cuda_module,
    device_arguments,
    parallel,
    scripts,
    storages,
    tensors,
    tracing,
)
from outboard.device.core import core
from outboard.device.register import register_device
from outboard.wire.plans import MAX_DEVICES


def install(gpus: int) -> None:
    gpus = min(gpus, MAX_DEVICES)
    register_device()
    core.alias_cuda(gpus)
    cuda_module.install(gpus)
    device_arguments.install()
    parallel.install()
    scripts.install()
    storages.install()
    tensors.install()
    tracing.install()
