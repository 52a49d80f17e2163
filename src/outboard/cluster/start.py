"""`outboard.init_distributed()`."""

import concurrent.futures
import datetime
import itertools
import os
import shlex
import socket
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from outboard import settings
from outboard.cluster import ending, interfaces, launchers
from outboard.cluster.launchers import Place, log
from outboard.cluster.rendezvous import master
from outboard.cluster.rendezvous.gather import gather
from outboard.errors import BadSetting, CannotMeet
from outboard.schedulers import allocations, sites

DEFAULT_SECONDS = 300.0
_COLLECTIVE_SECONDS = {"nccl": 600, "gloo": 1800}  # PyTorch's defaults.

_joined: tuple[Place, Any] | None = None
_groups = itertools.count()


def init_distributed(
    backend: str | None = None,
    *,
    timeout: float | datetime.timedelta = DEFAULT_SECONDS,
    expect_world_size: int | None = None,
) -> tuple[int, int, int]:
    """Join this job's process group under any launcher, and return (rank, world_size, local_rank).

    It makes this rank's GPU the current one. The backend is NCCL if there is a GPU, and else Gloo.
    `timeout` is how long the ranks may take to meet, in seconds. Collectives get PyTorch's usual
    time, or this if it is longer. Calling it again is harmless.
    """
    global _joined
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if not 0 < seconds <= 1e7:
        raise BadSetting(f"The timeout is {timeout}.", "Give seconds, above 0.")
    place = _joined[0] if _joined else launchers.find_place(os.environ)
    size = dist.get_world_size() if dist.is_initialized() else place.size
    if expect_world_size not in (None, size):
        raise _wrong_size(size, expect_world_size or 0, place)
    local_rank = place.local_rank if place.local_rank is not None else _guess_local_rank(place)
    if dist.is_initialized():
        return dist.get_rank(), size, local_rank
    has_nccl = _is_gpu_remote() or (torch.cuda.is_available() and dist.is_nccl_available())
    backend = backend or ("nccl" if has_nccl else "gloo")
    gpu = _choose_gpu(place, local_rank, may_share="nccl" not in backend)
    if not _joined:
        _joined = (
            place,
            _meet(place, local_rank, backend, gpu if "nccl" in backend else None, seconds),
        )
    _form_group(
        place, dist.PrefixStore(f"group/{next(_groups)}", _joined[1]), backend, gpu, seconds
    )
    return place.rank, place.size, local_rank


def _is_gpu_remote() -> bool:
    """Under `outboard run`, only the program itself is told that cuda is available."""
    return settings.CUDA_ALIAS.read() > 0


def _launch_line(nodes: int, per_node: int | str) -> str:
    return f"outboard launch --nodes {nodes} --gpus-per-node {per_node} {shlex.join(sys.argv)}"


def _wrong_size(size: int, expected: int, place: Place) -> CannotMeet:
    nodes = len(allocations.find_allocation(os.environ).hosts) or max(
        size // (place.local_size or size), 1
    )
    gpus = torch.cuda.device_count()
    if expected % nodes or (gpus > 1 and expected > nodes * gpus):
        nodes = next(
            n
            for n in range(1, expected + 1)
            if expected % n == 0 and expected <= n * (gpus or expected)
        )
    return CannotMeet(
        f"The script expected world_size={expected} but got {size}, from the launcher "
        f"({place.launcher.name}).",
        f"This gives {expected}:\n  {_launch_line(nodes, expected // nodes)}",
    )


def _guess_local_rank(place: Place) -> int:
    """Ranks that were set by hand fill the nodes in order."""
    return place.rank % (place.local_size or torch.cuda.device_count() or place.size)


def _choose_gpu(place: Place, local_rank: int, may_share: bool) -> int | None:
    count = torch.cuda.device_count() if _is_gpu_remote() or torch.cuda.is_available() else 0
    ranks = max(place.local_size or 0, local_rank + 1)
    if count == 0 or (may_share and 1 < count < ranks):
        return None
    if 1 < count < ranks:
        raise CannotMeet(
            f"There are {ranks} ranks on this node, but only {count} GPUs are visible.",
            f"Start {count} on each node, as `outboard launch` does, or ask the scheduler for more "
            "GPUs.",
        )
    if count == 1 and local_rank > 0:
        log.warning(
            'outboard: Rank %d sees one GPU, so it uses cuda:0: write device="cuda", not the local '
            "rank. "
            "If NCCL fails, ask Slurm for --gpus-per-node in place of --gpus-per-task.",
            place.rank,
        )
    torch.cuda.set_device(index := local_rank if count > 1 else 0)
    return index


def _meet(place: Place, local_rank: int, backend: str, gpu: int | None, seconds: float) -> Any:
    site, variables = sites.find_site(os.environ), os.environ
    if site:
        _apply(site, place)
    if place.size == 1:
        _warn_if_unlaunched(place)
        store, peer, where = dist.HashStore(), "", {"MASTER_ADDR": master.LOOPBACK}
    else:
        uuid = None if gpu is None else str(torch.cuda.get_device_properties(gpu).uuid)
        met = gather(place, site, uuid, seconds, backend.lower())
        store, peer = met.store, met.peer_address
        where = {"MASTER_ADDR": met.address, "MASTER_PORT": str(met.port)}
    is_local = not peer and place.local_size == place.size
    if is_local or not interfaces.has_usable_name():
        own = interfaces.own_address_toward(peer) if peer else master.LOOPBACK
        if (is_local or peer) and (name := interfaces.holding(own)):
            variables.setdefault("GLOO_SOCKET_IFNAME", name)
    numbers = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
    }
    variables.update({name: str(value) for name, value in numbers.items() if value is not None})
    variables.update(
        {name: value for name, value in where.items() if variables.get(name, "0") in ("", "0")}
    )
    return store


def _apply(site: sites.Site, place: Place) -> None:
    wanted, lacks_plugin = sites.variables_of(site, os.environ)
    notes = []
    for name, value in wanted.items():
        notes.append(
            f"kept your {name}={os.environ[name]}" if name in os.environ else f"set {name}={value}"
        )
        os.environ.setdefault(name, value)
    if place.rank == 0 and notes:
        log.warning("outboard: For %s, %s.", site.name, ", ".join(notes))
    if place.rank == 0 and lacks_plugin and site.plugin and place.local_size != place.size:
        log.warning(
            "outboard: No %s is on LD_LIBRARY_PATH, so NCCL uses slow sockets between nodes.",
            site.plugin.library,
        )


def _warn_if_unlaunched(place: Place) -> None:
    job = (
        allocations.find_allocation(os.environ)
        if place.launcher is launchers.ALONE
        else allocations.Allocation()
    )
    if (nodes := len(job.hosts)) > 1 or job.tasks > 1:
        log.warning(
            "outboard: This job has %d task(s) on %d node(s), but only one process runs: its "
            "script starts Python without %s. Use:\n  %s",
            *(job.tasks or nodes, nodes, "srun" if job.scheduler == "slurm" else "mpiexec"),
            _launch_line(nodes, torch.cuda.device_count() or max(job.tasks // nodes, 1)),
        )


def _form_group(place: Place, store: Any, backend: str, gpu: int | None, seconds: float) -> None:
    """A backend that cannot connect may wait for ever, so it gets a thread of its own."""
    device = torch.device("cuda", gpu) if gpu is not None and "nccl" in backend else None
    time_limit = datetime.timedelta(seconds=max(seconds, _COLLECTIVE_SECONDS.get(backend, 0)))
    total = concurrent.futures.Future[float]()

    def form() -> None:
        try:
            if device:
                torch.cuda.set_device(device)
            dist.init_process_group(
                backend,
                store=store,
                rank=place.rank,
                world_size=place.size,
                timeout=time_limit,
                device_id=device,
            )
            if "gloo" in backend or _is_gpu_remote():
                ending.protect(dist.group.WORLD)
            one = torch.ones(1, device=device or "cpu")
            dist.all_reduce(one)
            total.set_result(one.item())
        except BaseException as error:
            total.set_exception(error)

    threading.Thread(target=form, name="outboard-start", daemon=True).start()
    start = (
        f"The ranks met, but on rank {place.rank} ({socket.gethostname()}) their first "
        f"{backend} all-reduce"
    )
    next_step = (
        "\n`outboard doctor --distributed` finds the interface, port or GPU link that is at fault."
    )
    if not concurrent.futures.wait([total], seconds).done:
        raise CannotMeet(f"{start} did not end in {seconds:g} s.", next_step)
    if isinstance(error := total.exception(), RuntimeError):
        raise CannotMeet(f"{start} failed: {error}", next_step) from error
    if total.result() != place.size:
        raise CannotMeet(f"{start} gave {total.result():g}, not {place.size}.", next_step)
