"""Make "rgpu" a PyTorch device. Nothing here connects."""

import functools
import os

import torch

from outboard.device import callbacks, compiling, session
from outboard.device.api import cuda_graphs
from outboard.device.api import module as api
from outboard.device.core import core
from outboard.device.kernels import extremes, overrides, sparse
from outboard.device.patches import (
    autocast,
    local_backward,
    model_state,
    profiling,
    saving,
    sending,
    weights,
)
from outboard.device.planning.traits import PYTHON_KERNELS, remote_operations
from outboard.device.session import progress, shutdown
from outboard.errors import Unsupported
from outboard.wire.graphs import SCHEMAS

_PARTS = (
    *(saving, sending, autocast, cuda_graphs, compiling),
    *(local_backward, model_state, profiling, progress, shutdown, weights),
)
_aten = torch.library.Library("aten", "IMPL")
_own = torch.library.Library("outboard", "FRAGMENT")


@functools.cache
def register_device() -> None:
    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise Unsupported(
            f"PyTorch allows one added device in a process, and {taken_by!r} is already there.",
            "Use rgpu in a process that does not import that device's package.",
        )
    torch.utils.rename_privateuse1_backend("rgpu")
    core.install(callbacks)
    _register_kernels()
    torch._register_device_module("rgpu", api)
    torch.utils.generate_methods_for_privateuse1_backend()
    for part in _PARTS:
        part.install()
    # transformers would otherwise download native GPU kernels, and launch them on this machine.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    session.on_connect.append(overrides.route_for)


def _register_kernels() -> None:
    for name, keyed_by_value in remote_operations():
        core.register_operation(name, keyed_by_value)
    for name, kernel in PYTHON_KERNELS.items():
        _aten.impl(name, kernel, "PrivateUse1")
    for name in extremes.NAMES:
        op = getattr(torch.ops.aten, name).default
        kernel = functools.partial(
            extremes.reduce, op, torch.library.get_kernel(op, "AutogradPrivateUse1")
        )
        _aten.impl(name, kernel, "AutogradPrivateUse1", with_keyset=True)
    for name, kernel, key in sparse.kernels():
        _aten.impl(name, kernel, key)
    for name, signature in SCHEMAS.items():
        _own.define(name.partition("::")[2] + signature)
        _own.impl(name, torch.library.fallthrough_kernel, "Autograd")
        core.register_operation(name, True)
