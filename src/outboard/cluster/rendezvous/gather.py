"""Bring the ranks of a job to one store."""

import contextlib
import datetime
import os
import socket
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from outboard.cluster import interfaces, launchers
from outboard.cluster.launchers import Place
from outboard.cluster.rendezvous import master
from outboard.cluster.rendezvous.check_in import Arrival, CheckIn
from outboard.errors import CannotMeet
from outboard.schedulers import allocations
from outboard.schedulers.sites import Site


@dataclass(frozen=True)
class Gathered:
    store: Any
    address: str
    port: int
    peer_address: str  # Of a rank on another node, or "" if there is none.


def gather(
    place: Place, site: Site | None, gpu: str | None, seconds: float, backend: str = ""
) -> Gathered:
    variables, time_limit = os.environ, datetime.timedelta(seconds=seconds + 10)
    address, port = master.master_address(place, variables, site), master.given_port(variables)
    key = master.key_of(launchers.name_of_run(place, variables))
    is_elastic = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    restarts = variables.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefix = f"outboard/{restarts}/{place.size if is_elastic else ''}"
    own = interfaces.own_address_toward(address)
    with contextlib.ExitStack() as stack:
        try:
            if place.rank == 0 and not is_elastic:
                listener, is_given = master.listen_as_master(address, port), bool(port)
                port = int(listener.getsockname()[1])
                store = dist.TCPStore(
                    master.LOOPBACK,
                    port,
                    None,
                    True,
                    time_limit,
                    wait_for_workers=False,
                    master_listen_fd=listener.detach(),
                )
                if not is_given:
                    stack.enter_context(master.announcing(address, key, port))
            else:
                port = master.find_master(address, port, key, seconds)
                store = dist.TCPStore(address, port, timeout=time_limit)
            shared = dist.PrefixStore(prefix, store)
            hosts = allocations.find_allocation(variables).hosts if place.rank == 0 else ()
            check_in = CheckIn(
                shared, place.rank, place.size, f"{address}:{port}", hosts, seconds, is_elastic
            )
            verdict = check_in.run(Arrival(socket.gethostname(), os.getpid(), own, gpu, backend))
        except dist.DistError as error:
            raise CannotMeet(
                f"Rank {place.rank} lost its connection to rank 0 at {address}:{port}: "
                f"{str(error).splitlines()[0]}",
                "\nRead rank 0's output. If it has none, another program may hold that port.",
            ) from None
    is_with_master = not own or interfaces.holding(_resolved(address)) or own.startswith("127.")
    return Gathered(
        shared,
        address,
        port,
        verdict.far_address and (verdict.far_address if is_with_master else address),
    )


def _resolved(host: str) -> str:
    with contextlib.suppress(OSError):
        return socket.gethostbyname(host)
    return host
