"""Test several nodes together. Each runs this, and all come to the same list of checks."""

import contextlib
import importlib.metadata
import os
import platform
import re
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from outboard.cluster import interfaces
from outboard.cluster.rendezvous import master
from outboard.diagnose.doctor import frameworks, local, paths
from outboard.diagnose.doctor.checks import Check, failed, of_child, passed, skipped, warning
from outboard.process import children

T = TypeVar("T")
RENDEZVOUS_PORT = 29500  # torchrun's default.
ALL_REDUCE_SECONDS = 90.0
_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class Team:
    me: int
    exchange: Callable[[bytes], list[bytes]]  # Give one's own, and get every node's, in order.
    met_at: str | None = None  # None if they are in touch some other way than a rendezvous port.

    def share(self, value: T, kind: Any) -> list[T]:
        return [
            msgspec.json.decode(data, type=kind)
            for data in self.exchange(msgspec.json.encode(value))
        ]


class Inventory(msgspec.Struct, frozen=True):
    host: str
    checks: list[Check]
    versions: dict[str, str]
    has_nccl: bool
    has_usable_name: bool
    variables: dict[str, str]


def check_nodes(team: Team, seconds: float | None) -> Iterator[Check]:
    every = team.share(_inventory(seconds), Inventory)
    yield from map(_alone, every)
    yield _versions(every)
    nodes, attempts, port_problem = _try_ports(team)
    if team.met_at:
        yield passed("rendezvous port", f"Every rank reached {team.met_at}.")
    else:
        yield (
            port_problem
            or paths.blocked("rendezvous port", "rendezvous", nodes, attempts)
            or passed(
                "rendezvous port",
                f"Every node reaches port {nodes[0].ports['rendezvous']} of {nodes[0].host}.",
            )
        )
    problem = paths.blocked("ephemeral ports", "ephemeral", nodes, attempts)
    yield problem or passed("ephemeral ports", "One was open on each node, to each of its peers.")
    networks = paths.working_interfaces(nodes, attempts)
    if not networks:
        no_way = "No one network joins all the nodes."
        yield (
            skipped("interfaces", no_way)
            if problem
            else failed("interfaces", "nccl-bad-interface", no_way)
        )
        yield from (skipped(f"{backend} all-reduce", no_way) for backend in ("gloo", "nccl"))
        return
    names = min(networks, key=lambda found: len(list(_misfits(every, [found]))))
    address, seconds = paths.bare(nodes[0].addresses[names[0]]), seconds or ALL_REDUCE_SECONDS
    settings = {"GLOO_SOCKET_IFNAME": names[team.me], "NCCL_SOCKET_IFNAME": f"={names[team.me]}"}
    gloo = _all_reduce(team, "gloo", address, settings, seconds)
    nccl = skipped("nccl all-reduce", "It needs NCCL and a GPU on each of several nodes.")
    if all(node.has_nccl for node in every) and len({node.host for node in every}) > 1:
        nccl = _all_reduce(team, "nccl", address, settings, seconds)
        without = settings | {"NCCL_IB_DISABLE": "1"}
        if (
            nccl.status == "failed"
            and _all_reduce(team, "nccl", address, without, seconds).status == "passed"
        ):
            nccl = failed(
                nccl.name,
                "rdma-error",
                f"{nccl.detail} With NCCL_IB_DISABLE=1 it gave the known sum.",
            )
    yield _interfaces(every, networks, names, gloo.status == "passed", nccl.status == "passed")
    yield from (gloo, nccl)


def _inventory(seconds: float | None) -> Inventory:
    setup = local.Setup()
    checks = list(local.check_machine(True, seconds, setup))
    versions = {
        "torch": setup.torch,
        "driver": setup.driver,
        "Python": platform.python_version(),
        "outboard": importlib.metadata.version("outboard"),
    }
    variables = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    return Inventory(
        socket.gethostname(),
        checks,
        versions,
        setup.can_use_nccl,
        interfaces.has_usable_name(),
        variables,
    )


def _alone(node: Inventory) -> Check:
    name = f"{node.host} alone"
    # The interfaces are judged later, with what has been seen to work.
    failures = [
        check for check in node.checks if check.status == "failed" and check.name not in _VARIABLES
    ]
    if not failures:
        return passed(
            name, f"{sum(check.status == 'passed' for check in node.checks)} checks passed."
        )
    first = failures[0]
    if first.name == "driver" and first.cause in ("no-nvidia-driver", "container-without-gpu"):
        return warning(name, first.cause, "It has no GPU, so only Gloo on the CPU is tested.")
    return msgspec.structs.replace(
        first, name=name, detail=f"On {node.host}, {first.name}: {first.detail}"
    )


def _versions(every: Sequence[Inventory]) -> Check:
    first = every[0]
    for what, status in (
        ("torch", failed),
        ("driver", warning),
        ("Python", warning),
        ("outboard", warning),
    ):
        if other := next(
            (node for node in every if node.versions[what] != first.versions[what]), None
        ):
            detail = (
                f"{what} is {first.versions[what]} on {first.host}, and "
                f"{other.versions[what]} on {other.host}."
            )
            return status("versions", "version-skew", detail)
    return passed(
        "versions", "; ".join(f"{what} {version}" for what, version in first.versions.items())
    )


def _address_in_use(team: Team) -> str:
    other = team.met_at.rpartition(":")[0] if team.met_at else os.environ.get("SSH_CONNECTION", "")
    return interfaces.own_address_toward(other.partition(" ")[0])


def _try_ports(team: Team) -> tuple[list[paths.Node], list[paths.Attempt], Check | None]:
    greeting, ports, problem = secrets.token_hex(8), {}, None
    wanted = {"ephemeral": 0}
    if team.me == 0 and not team.met_at:
        wanted["rendezvous"] = master.given_port(os.environ) or RENDEZVOUS_PORT
    with contextlib.ExitStack() as stack:
        for kind, port in wanted.items():
            try:
                listener = master.listen("", port)
            except OSError as error:
                problem = failed(
                    "rendezvous port",
                    "port-in-use",
                    f"Port {port} of {socket.gethostname()}: {error.strerror}.",
                )
                continue
            ports[kind] = listener.getsockname()[1]
            stack.enter_context(master.answering(listener, greeting))
        own = paths.Node(
            socket.gethostname(),
            interfaces.addresses(),
            greeting,
            ports,
            paths.ephemeral_range(),
            _address_in_use(team),
        )
        nodes = team.share(own, paths.Node)
        tried = team.share(paths.try_peers(nodes, team.me), list[paths.Attempt])
    return (
        nodes,
        [attempt for some in tried for attempt in some],
        team.share(problem, Check | None)[0],
    )


def _all_reduce(
    team: Team, backend: str, address: str, variables: dict[str, str], seconds: float
) -> Check:
    name = f"{backend} all-reduce"
    with socket.create_server(("", 0)) as placeholder:
        ports = team.share(placeholder.getsockname()[1], int)
    team.share(0, int)  # The first node's port is free again.
    kind = "cuda" if backend == "nccl" else "cpu"
    job = frameworks.trial(
        "all_reduce",
        kind,
        f"{address}:{ports[0]}",
        team.me,
        len(ports),
        **variables,
        NCCL_DEBUG="INFO",
    )
    (outcome,) = children.run([job], seconds)
    if not outcome.records:
        check = of_child(name, outcome, "collective-timeout", "nccl-system-error")
    elif not outcome.records[0]["is_right"]:
        check = failed(name, "nccl-system-error", "It gave a wrong sum.")
    else:
        transport = re.search(r"Using network (.+)", outcome.output)
        speed = f"{outcome.records[0]['bytes_per_second'] / 1e9:.2f} GB/s"
        check = passed(
            name, f"It gave the known sum, at {speed} over {transport[1] if transport else 'TCP'}."
        )
    # A node that timed out or lost its peer knows least.
    return min(
        team.share(check, Check),
        key=lambda c: (c.status != "failed", c.cause in ("collective-timeout", "peer-died")),
    )


def _misfits(every: Sequence[Inventory], networks: list[list[str]]) -> Iterator[str]:
    for number, node in enumerate(every):
        working = [names[number] for names in networks]
        for variable, value in node.variables.items():
            fits = (
                str.__eq__
                if variable.startswith("GLOO") or value.startswith("=")
                else str.startswith
            )
            if not value.startswith("^") and not any(
                fits(name, given) for name in working for given in value.lstrip("=").split(",")
            ):
                yield (
                    f"On {node.host}, {variable} is {value}, which does not reach the other nodes."
                )


def _interfaces(
    every: Sequence[Inventory],
    networks: list[list[str]],
    names: list[str],
    with_gloo: bool,
    with_nccl: bool,
) -> Check:
    hosts: dict[str, dict[str, None]] = {}
    for node, name in zip(every, names, strict=True):
        hosts.setdefault(name, {})[node.host] = None
    seen = "Gloo and NCCL" if with_gloo and with_nccl else "Gloo" if with_gloo else "TCP"
    lines = [
        f"export GLOO_SOCKET_IFNAME={name} NCCL_SOCKET_IFNAME={name}  # On {', '.join(some)}; seen "
        f"to work with {seen}."
        for name, some in hosts.items()
    ]
    listed = "".join(f"\n{line}" for line in lines)
    if misfit := next(_misfits(every, networks), None):
        return failed("interfaces", "nccl-bad-interface", misfit, *lines)
    unnamed = [
        node.host
        for node in every
        if not node.has_usable_name and _VARIABLES[0] not in node.variables
    ]
    if unnamed and len({node.host for node in every}) > 1:
        detail = (
            f"The name {unnamed[0]} leads to loopback there, which Gloo would offer to its "
            f"peers.{listed}"
        )
        return warning(
            "interfaces", "nccl-bad-interface", detail, "Put those lines in the job's script."
        )
    return passed("interfaces", f"These join all the nodes.{listed}")
