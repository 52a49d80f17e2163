"""Find which of the nodes' interfaces reach each other, and on which ports."""

import concurrent.futures
import contextlib
import errno
import ipaddress
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

from outboard.diagnose.doctor.checks import Check, failed

CONNECT_SECONDS = 4.0
ALL_PAIRS_UP_TO = 16  # More nodes try only the first, and their neighbours.
OPEN = "open"


class Node(msgspec.Struct, frozen=True):
    host: str
    addresses: dict[str, str]  # By interface, with the prefix: 192.0.2.1/24.
    greeting: str  # What its listeners answer. An address may well lead to another machine.
    ports: dict[str, int]  # "ephemeral", and on the first node perhaps "rendezvous".
    ephemeral_range: str
    in_use: str  # The node's address on the network that the nodes now talk over.


class Attempt(msgspec.Struct, frozen=True):
    source: int
    target: int
    interface: str  # The target's.
    kind: str  # "rendezvous" or "ephemeral"
    result: str
    own_address: str = ""


def ephemeral_range() -> str:
    with contextlib.suppress(OSError):
        return ":".join(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return "49152:65535"


def bare(address: str) -> str:
    return address.partition("/")[0]


def try_peers(nodes: Sequence[Node], me: int) -> list[Attempt]:
    count, own = len(nodes), set(map(bare, nodes[me].addresses.values()))
    is_near = count <= ALL_PAIRS_UP_TO or me == 0
    peers = set(range(count) if is_near else (0, (me + 1) % count, (me - 1) % count)) - {me}

    def attempt(target: int, interface: str, kind: str) -> Attempt:
        node = nodes[target]
        return Attempt(
            me,
            target,
            interface,
            kind,
            *_connect(bare(node.addresses[interface]), node.ports[kind], node.greeting),
        )

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        attempts = [
            pool.submit(attempt, target, interface, kind)
            for target in sorted(peers)
            for interface, address in nodes[target].addresses.items()
            # Loopback and container bridges have the same address on every node.
            if bare(address) not in own or nodes[target].host == nodes[me].host
            for kind in nodes[target].ports
        ]
    return [future.result() for future in attempts]


def _connect(address: str, port: int, greeting: str) -> tuple[str, str]:
    try:
        with socket.create_connection((address, port), CONNECT_SECONDS) as connection:
            is_them = connection.recv(len(greeting)) == greeting.encode()
            return OPEN if is_them else "another machine", connection.getsockname()[0]
    except TimeoutError:
        return "timed out", ""
    except OSError as error:
        return "refused" if error.errno == errno.ECONNREFUSED else "no route", ""


def working_interfaces(nodes: Sequence[Node], attempts: Sequence[Attempt]) -> list[list[str]]:
    """Return each network on which all nodes reach each other, as an interface for each node."""
    tried = {(a.source, a.target, a.interface): a for a in attempts if a.kind == "ephemeral"}
    pairs, networks = {key[:2] for key in tried}, []
    for first in nodes[0].addresses:
        names = [first]
        for number, node in enumerate(nodes[1:], 1):
            used = tried.get((number, 0, first))
            names += [
                name
                for name, address in node.addresses.items()
                if used and bare(address) == used.own_address
            ][:1]
        if len(names) == len(nodes) and all(
            (found := tried.get((source, target, names[target]))) and found.result == OPEN
            for source, target in pairs
        ):
            networks.append(names)
    return networks


def blocked(
    name: str, kind: str, nodes: Sequence[Node], attempts: Sequence[Attempt]
) -> Check | None:
    """Name the first pair of nodes between which no address has this kind of port open."""
    own = [a for a in attempts if a.kind == kind]
    for source, target in dict.fromkeys((a.source, a.target) for a in own):
        tried = [a for a in own if (a.source, a.target) == (source, target)]
        if any(a.result == OPEN for a in tried):
            continue
        node = nodes[target]
        ports = node.ephemeral_range if kind == "ephemeral" else str(node.ports[kind])
        results = ", ".join(f"{bare(node.addresses[a.interface])} {a.result}" for a in tried)
        # The network that is known to carry something is the one to open.
        networks = [ipaddress.ip_interface(node.addresses[a.interface]).network for a in tried]
        used = [ipaddress.ip_address(each.in_use) for each in nodes if each.in_use]
        network = max(networks, key=lambda each: any(address in each for address in used))
        rule = f"iptables -I INPUT -p tcp -s {network} --dport {ports} -j ACCEPT"
        detail = (
            f"{nodes[source].host} cannot reach port {node.ports[kind]} of {node.host}: {results}."
        )
        cause = "nccl-connect-failed" if kind == "ephemeral" else "rendezvous-timeout"
        return failed(
            name,
            cause,
            detail,
            f"Ask the administrator to open TCP {ports.replace(':', '-')} between the nodes, and "
            f"to nobody else: `{rule}`.",
        )
    return None
