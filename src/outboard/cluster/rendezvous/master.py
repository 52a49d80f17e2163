"""Where the ranks meet: rank 0's host, and a port that no other job has.

Rank 0 takes any free port, and announces it on the first free one of a few that follow from the
run's name. The others only read announcements, so they can never disturb another job.
"""

import contextlib
import errno
import hashlib
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping

from outboard.cluster import launchers
from outboard.cluster.launchers import Place, log
from outboard.errors import BadSetting, CannotMeet
from outboard.schedulers import allocations
from outboard.schedulers.sites import Site

LOOPBACK = "127.0.0.1"
REPORT_SECONDS = 30
_CANDIDATES = 16
_PORTS = range(20_000, 30_000)  # Below Linux's ephemeral range.
_CONNECT_SECONDS = 1.0


def master_address(place: Place, variables: Mapping[str, str], site: Site | None) -> str:
    if given := variables.get("MASTER_ADDR", "").strip():
        return given
    if place.local_size == place.size:
        return LOOPBACK
    job = allocations.find_allocation(variables)
    step = variables.get("SLURM_STEP_NODELIST", "") if place.launcher.name == "srun" else ""
    if hosts := allocations.expand_hosts(step) or job.hosts:
        return first_host(hosts[0], job, site)
    if (world := launchers.mpi_world(place.launcher)) and world.Get_size() == place.size:
        return str(world.bcast(socket.gethostname()))
    # Rank 0 usually runs where mpiexec does. If not, nothing is announced there.
    from_open_mpi = re.search(r"tcp://([\d.]+)", variables.get("OMPI_MCA_orte_hnp_uri", ""))
    if guess := launchers.hydra_control(place.launcher).rpartition(":")[0] or (
        from_open_mpi and from_open_mpi[1]
    ):
        return guess
    raise CannotMeet(
        "Nothing says where rank 0 runs.", "Export MASTER_ADDR, as the name of its host."
    )


def first_host(host: str, job: allocations.Allocation, site: Site | None) -> str:
    if site and site.master_host != "{host}":
        return site.master_host.replace("{host}", host.partition(".")[0])
    return allocations.address_of(host, job)


def given_port(variables: Mapping[str, str]) -> int | None:
    text = variables.get("MASTER_PORT", "").strip()
    if text and not (re.fullmatch(r"[0-9]{1,5}", text) and int(text) <= 65535):
        raise BadSetting(
            f"MASTER_PORT is {text[:40]!r}.", "Give a port, or unset it to have one chosen."
        )
    return int(text or 0) or None


def key_of(run: str) -> str:
    return hashlib.sha256(f"{os.getuid()} {run}".encode(errors="replace")).hexdigest()[:32]


def candidates(key: str) -> list[int]:
    digests = (hashlib.sha256(f"{key} {n}".encode()).hexdigest() for n in range(_CANDIDATES))
    return [_PORTS[int(digest, 16) % len(_PORTS)] for digest in digests]


def listen(address: str, port: int) -> socket.socket:
    """A job on one machine cannot be reached from another."""
    if address == LOOPBACK or not socket.has_dualstack_ipv6():
        return socket.create_server(
            (address if address == LOOPBACK else "", port), backlog=socket.SOMAXCONN
        )
    return socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
    )


def listen_as_master(address: str, port: int | None) -> socket.socket:
    try:
        return listen(address, port or 0)
    except OSError as error:
        why = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be had ({error.strerror})"
        )
        raise CannotMeet(
            f"MASTER_PORT {port} {why} on {socket.gethostname()}.",
            "Unset it to have a free port chosen. `ss -ltnp` shows who listens.",
        ) from None


@contextlib.contextmanager
def answering(listener: socket.socket, text: str) -> Iterator[None]:
    """Give this text to whoever connects."""

    def answer() -> None:
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as visitor, contextlib.suppress(OSError):
                    visitor.sendall(text.encode())

    threading.Thread(target=answer, daemon=True).start()
    with listener:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def announcing(address: str, key: str, port: int) -> contextlib.AbstractContextManager[None]:
    for candidate in candidates(key):
        with contextlib.suppress(OSError):
            return answering(listen(address, candidate), f"{key} {port}")
        with contextlib.suppress(OSError):
            if _announced(LOOPBACK, candidate, key):
                raise CannotMeet(
                    "Two processes claim rank 0 of this job.",
                    "Check that each gets its own RANK. If they are two jobs, give each a "
                    "MASTER_PORT.",
                )
    raise CannotMeet(
        "All the ports on which this job could meet are in use.", "Export MASTER_PORT."
    )


def _announced(address: str, candidate: int, key: str) -> int | None:
    with socket.create_connection((address, candidate), _CONNECT_SECONDS) as connection:
        found = re.fullmatch(rf"{key} (\d{{1,5}})".encode(), connection.recv(64))
    return int(found[1]) if found else None


def pauses() -> Iterator[None]:
    """Quick at first, and then gentle on a rank 0 that thousands of others ask."""
    started = time.monotonic()
    while True:
        yield
        time.sleep(min(0.005 + (time.monotonic() - started) / 10, 0.5))


def find_master(address: str, port: int | None, key: str, seconds: float) -> int:
    """Return rank 0's port, once it answers."""
    started, reports, trouble = time.monotonic(), 1, OSError("no answer")
    ports = candidates(key)
    for _ in pauses():
        for candidate in () if port else ports:
            try:
                if (
                    port := _announced(address, candidate, key)
                ) or time.monotonic() > started + seconds:
                    break
            except OSError as error:
                trouble = error
                if time.monotonic() > started + seconds or isinstance(error, socket.gaierror):
                    break
        if port:
            try:
                socket.create_connection((address, port), 3 * _CONNECT_SECONDS).close()
                return port
            except OSError as error:
                trouble = error
        tried = (
            f"{address}, port {port}" if port else f"{address}, ports {', '.join(map(str, ports))}"
        )
        if time.monotonic() - started > seconds:
            break
        if time.monotonic() - started > reports * REPORT_SECONDS:
            reports += 1
            log.warning("outboard: Still looking for rank 0 at %s: %s.", tried, trouble)
    reason = (
        "Check that rank 0 has started"
        if isinstance(trouble, ConnectionRefusedError)
        else "Check the name, and that no firewall blocks the port"
    )
    raise CannotMeet(
        f"Rank 0 was not found in {seconds:g} s. {socket.gethostname()} tried {tried}: "
        f"{trouble.strerror or trouble}.",
        f"\n{reason}, and that MASTER_ADDR is its host. `outboard doctor --distributed --hosts "
        "A,B` tests the way.",
    )
