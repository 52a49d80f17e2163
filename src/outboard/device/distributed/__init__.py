"""`torch.distributed` on the device.

Here every group is Gloo's, whatever was asked for. It carries CPU tensors, objects and barriers. A
collective on device tensors becomes one message, for the same ranks' group on the server.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from outboard.device.core import core
from outboard.device.distributed import collectives, members
from outboard.device.session.failures import Owner, owner_of
from outboard.imports import when_imported
from outboard.pytorch import internals, patching

_HOMES = ("torch.distributed.distributed_c10d", "torch.distributed")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _wrap(name: str, make: Callable[[Any], Any], homes: tuple[str, ...] = _HOMES) -> None:
    usual = patching.original(f"{homes[0]}:{name}")
    replacement = functools.wraps(usual)(make(usual))
    for home in homes:
        patching.put(f"{home}:{name}", replacement)


def _has_own_gpu() -> bool:
    return not core.asked_gpus() and torch.cuda.is_available()


def _is_ours(backend: str) -> bool:
    named = {part.rpartition(":")[2] for part in backend.lower().split(",")}
    return named <= {"gloo", "nccl", "undefined"}


def _for_own_gpu(asked: str) -> str:
    """A program that only imports rgpu keeps the backend of this machine's own GPU."""
    if not _has_own_gpu() or (":" in asked and "cuda" not in asked):
        return ""
    return ",cuda:gloo" if "nccl" not in asked and "gloo" in asked else ",cuda:nccl"


def _is_on_one_machine(size: int) -> bool:
    variables = os.environ
    is_launched_here = variables.get("LOCAL_WORLD_SIZE", "") == variables.get("WORLD_SIZE")
    return size == 1 or is_launched_here or variables.get("MASTER_ADDR") in _LOOPBACK


def _making_groups(make: Any) -> Any:
    signature = inspect.signature(make)

    def make_with_gloo(*given: Any, **named: Any) -> Any:
        call = signature.bind(*given, **named)
        values = call.arguments
        asked, rank, store = values["backend"], values["group_rank"], values["store"]
        if not _is_ours(asked) or rank is None:
            return make(*given, **named)
        collectives.install()
        size, values["backend"] = values["group_size"], f"cpu:gloo{_for_own_gpu(asked)}"
        if "nccl" not in values["backend"]:
            values.update(backend_options=None, device_id=None)
        cards = dist.PrefixStore(f"outboard/{values['group_name']}", store)
        members.introduce(cards, rank)
        # A program that asked for NCCL did not ask for a port that other machines can reach.
        is_private = "gloo" not in asked and _is_on_one_machine(size)
        if is_private := is_private and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        try:
            group, own_store = make(*call.args, **call.kwargs)
        finally:
            if is_private:
                del os.environ["GLOO_SOCKET_IFNAME"]
        gloo = group._get_backend(torch.device("cpu"))
        group._register_backend(torch.device("rgpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        internals.process_groups.pg_map[group] = asked, own_store
        world_ranks = values["global_ranks_in_group"] or range(size)
        timeout = values.get("timeout") or dist.default_pg_timeout
        members.add(group, cards, tuple(world_ranks), timeout.total_seconds(), "gloo" not in asked)
        return group, own_store

    return make_with_gloo


def _starting(start: Any) -> Any:
    signature = inspect.signature(start)

    def start_unbound(*given: Any, **named: Any) -> Any:
        call = signature.bind(*given, **named)
        backend, device = call.arguments.get("backend"), call.arguments.get("device_id")
        is_own = _has_own_gpu() and getattr(device, "type", "") == "cuda"
        if device is not None and not is_own and _is_ours(backend or "nccl"):
            call.arguments.update(backend=backend or "nccl", device_id=None)
        return start(*call.args, **call.kwargs)

    return start_unbound


def _destroying(destroy: Any) -> Any:
    def leave_and_destroy(group: Any = None, *given: Any, **named: Any) -> Any:
        try:
            members.leave(None if group is dist.group.WORLD else group)
        finally:
            destroy(group, *given, **named)

    return leave_and_destroy


def _answering(usual: Any) -> Any:
    def is_nccl_available() -> bool:
        is_program = owner_of(sys._getframe(1).f_code.co_filename) != Owner.FRAMEWORK
        return bool(is_program and core.asked_gpus()) or usual()

    return is_nccl_available


def _install_meshes() -> None:
    """PyTorch compares a mesh's type with that of its tensors."""
    target = "torch.distributed.device_mesh:DeviceMesh.__init__"
    make = patching.original(target)

    @functools.wraps(make)
    def make_on_ours(mesh: Any, device_type: str, *given: Any, **named: Any) -> None:
        is_ours = device_type == "cuda" and core.asked_gpus()
        make(mesh, "rgpu" if is_ours else device_type, *given, **named)

    patching.put(target, make_on_ours)


def install() -> None:
    if not dist.is_available():
        return
    dist.Backend.default_device_backend_map["rgpu"] = "gloo"
    _wrap("_new_process_group_helper", _making_groups, _HOMES[:1])
    _wrap("init_process_group", _starting)
    _wrap("destroy_process_group", _destroying)
    _wrap("batch_isend_irecv", collectives.batching)
    _wrap("is_nccl_available", _answering, _HOMES[1:])
    when_imported("torch.distributed.device_mesh", _install_meshes)
