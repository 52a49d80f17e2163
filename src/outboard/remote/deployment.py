"""Have a server running on a host that fits this machine's outboard and torch."""

import contextlib
import dataclasses
import math
import os
import random
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from outboard.errors import CannotDeploy
from outboard.remote import environment, shim_environment
from outboard.remote.dial import origin
from outboard.remote.installation import digest_of, imported_code, this_installation
from outboard.remote.login import Login
from outboard.remote.target import NO_PORT, Say, Target
from outboard.wire.address import Address, HostPort, SocketPath

LOCK_SECONDS = 3600
START_SECONDS = 180
DEFAULTS: dict[str, Any] = {
    "device": "cuda",
    "remote_port": NO_PORT,
    "remote_python": "",
    "index_url": "",
    "cache_gb": 20.0,
    "keep": "",
}
# A server's record, its arguments, and what to put on its path.
Prepared: TypeAlias = tuple[dict[str, Any], list[str], list[str]]


class Server(msgspec.Struct, frozen=True):
    name: str  # A digest of all that it was started with, but for its port.
    pid: int
    port: int | None  # A server that is ready has a port or a socket.
    token: str
    device: str
    torch: str  # It is empty for the shim's server.
    python: str
    sessions: int
    is_held: bool  # By a run, whose program may have no session yet.
    has_tcp_client: bool

    socket: str | None = None
    is_for_shim: bool = False
    is_leased: bool = False  # It was started for one run, on GPUs of its own.

    @property
    def is_ready(self) -> bool:
        return bool(self.port or self.socket)

    @property
    def address(self) -> Address:
        return SocketPath(self.socket) if self.socket else HostPort("127.0.0.1", self.port or 0)

    @property
    def is_in_use(self) -> bool:
        return self.sessions > 0 or self.is_held

    @property
    def has_client(self) -> bool:
        """A socket is reached only through a tunnel, and a tunnel holds its server."""
        return self.is_held or (self.sessions > 0 and self.has_tcp_client)


class Survey(msgspec.Struct, frozen=True):
    servers: list[Server]
    choices: dict[str, Any]
    log: str
    has_unsorted_uploads: bool


class Session(msgspec.Struct, frozen=True):
    """Its fields are those of `outboard deploy --status --json`."""

    id: int
    server: int
    program: str | None
    origin: str | None
    age_seconds: float
    gpu_bytes: int | None
    ram_bytes: int | None


class Parked(msgspec.Struct, frozen=True):
    """Its fields are those of `outboard deploy --status --json`."""

    id: int
    program: str | None
    origin: str | None
    reason: str
    parked_seconds: float
    seconds_left: float
    disk_bytes: int


def parked_sessions(login: Login) -> list[Parked]:
    return msgspec.convert(login.ask("list_parked"), list[Parked])


def sessions(login: Login) -> list[Session]:
    return msgspec.convert(login.ask("list_sessions"), list[Session])


def survey(login: Login) -> Survey:
    return msgspec.convert(login.ask("survey"), Survey)


def ensure_server(
    login: Login, say: Say, force: bool = False, restart: bool = False
) -> tuple[Server, bool]:
    """Return a server that is held for us, and whether it was started now."""
    found = survey(login)
    target = completed(login.target, found.choices)
    name = _name_of(target)
    if found.has_unsorted_uploads:
        _delete_unsorted_uploads(login, say)
    is_settled = _choices_of(target).items() <= found.choices.items()
    if target.gpus and (target.asks_for_lease or login.ask("uses_leases")):
        return _start_leased(login, target, is_settled, say), False
    server = _fitting(found, name, target)
    if server and is_settled and not (force or restart) and login.ask("hold", name):
        return server, False
    with locked(login, say):
        server = _fitting(survey(login), name, target)  # Whoever had the lock may have made it.
        is_new = server is None or restart
        if server is None or restart:
            server = _start(login, target, name, say, force)
        login.ask("hold", name)
        login.ask("remember", _choices_of(target))
        for other in survey(login).servers:
            if other.name == name or not _is_rival(other, target):
                continue
            if other.is_in_use and not force:
                say(
                    f"The server at {other.address} is in use, and is left running. --force "
                    "stops it."
                )
            else:
                login.ask("stop", other.name)
        if found.has_unsorted_uploads:  # A server that has only now stopped may have kept more.
            _delete_unsorted_uploads(login, say)
    return server, is_new


def start_again(login: Login, say: Say, is_leased: bool) -> Server:
    """Return a server like the one that a run had, held for it. The target must be complete.

    It replaces no newer deployment, and changes nothing that the host remembers.
    """
    target = login.target
    if is_leased or login.ask("uses_leases"):
        return _start_leased(login, dataclasses.replace(target, wait=True), True, say)
    name = _name_of(target)
    with locked(login, say):
        server = _fitting(survey(login), name, target) or _start(login, target, name, say, False)
        login.ask("hold", name)
    return server


def _is_rival(other: Server, target: Target) -> bool:
    """Whether a deployment takes its place. A leased server is one run's own, and ends with it."""
    return not other.is_leased and other.is_for_shim == target.is_for_shim


def _delete_unsorted_uploads(login: Login, say: Say) -> None:
    for folder in login.ask("delete_unsorted_uploads"):
        say(f"Warning: {folder} on the host may hold programs' inputs, and cannot be deleted.")


def completed(target: Target, remembered: dict[str, Any]) -> Target:
    unset = [name for name in DEFAULTS if getattr(target, name) is None]
    port = remembered.get("remote_port")
    if not port and not remembered.get("has_port"):
        port = NO_PORT
    elif target.is_for_shim:  # The number that is remembered is the device's.
        port = 0
    chosen: dict[str, Any] = DEFAULTS | remembered | {"remote_port": port}
    return dataclasses.replace(target, **{name: chosen[name] for name in unset})


def _choices_of(target: Target) -> dict[str, Any]:
    choices = {name: getattr(target, name) for name in DEFAULTS}
    port = choices.pop("remote_port")
    return choices | (
        {} if target.is_for_shim else {"remote_port": max(port, 0), "has_port": port >= 0}
    )


def _name_of(target: Target) -> str:
    ours = this_installation()
    settings = (
        target.device,
        target.remote_python,
        float(target.cache_gb or 0),
        target.is_for_shim,
        target.keep,
    )
    code, modules = imported_code(target.imports)
    return digest_of([ours.code.digest, ours.torch_release, code.digest, modules, *settings])


def _fitting(found: Survey, name: str, target: Target) -> Server | None:
    for server in found.servers:
        ports = (0, server.port) if server.port else (NO_PORT,)
        if server.name == name and server.is_ready and target.remote_port in ports:
            return server
    return None


def prepare_for_nodes(
    login: Login, target: Target, node_facts: Callable[[bool], Any], say: Say
) -> Prepared:
    """`node_facts` takes whether a build of torch must be chosen. It may wait in a queue."""
    named = environment.inspect_named(login, target, ["torch"])
    facts = node_facts(not (named and named["packages"]["torch"]))
    with locked(login, say):
        return _prepare(login, target, say, facts)


def _prepare(login: Login, target: Target, say: Say, node_facts: Any = None) -> Prepared:
    if target.is_for_shim:
        python, paths = shim_environment.prepare(login, target, say)
    else:
        python, paths = environment.prepare(login, target, say, node_facts)
    record: dict[str, Any] = {
        "device": target.device,
        "python": python,
        "torch": this_installation().torch_release,
    }
    record["port"] = None if target.remote_port == NO_PORT else target.remote_port
    if target.is_for_shim:
        return record | {"is_for_shim": True, "torch": ""}, ["shim", "serve"], paths
    code, modules = imported_code(target.imports)
    arguments = ["serve", f"--device={target.device}", f"--cache-gb={target.cache_gb}"]
    arguments.append("--allow-kernels")  # Whoever has its token has a login here anyway.
    arguments += [f"--keep={target.keep}"] if target.keep else []
    arguments += [f"--import={module}" for module in modules]
    return record, arguments, [*paths, code.put(login)] if code.files else paths


def _start_leased(login: Login, target: Target, is_settled: bool, say: Say) -> Server:
    name = secrets.token_hex(8)
    with locked(login, say):  # Not while it waits in the queue.
        record, arguments, paths = _prepare(login, target, say)
        lease = target.lease_words(f"from {socket.gethostname()}")
        arguments += [] if target.is_for_shim else [f"--devices={target.gpus}"]
        record |= {"name": name, "is_leased": True, "port": record["port"] and 0}
        login.ask("start", record, arguments, paths, lease)
    server = _await(login, name, math.inf if target.wait else target.timeout_or(START_SECONDS))
    if not is_settled:  # Only now are the options known to work.
        with locked(login, say):
            login.ask("remember", _choices_of(target))
    return server


def _start(login: Login, target: Target, name: str, say: Say, force: bool) -> Server:
    record, arguments, paths = _prepare(login, target, say)
    in_the_way = [
        other
        for other in survey(login).servers
        if other.name == name or other.port == target.remote_port
    ]
    for other in in_the_way:
        is_in_use = other.sessions or (other.is_ready and other.is_held)
        if is_in_use and not (force and _is_rival(other, target)):
            raise CannotDeploy(
                f"The server, process {other.pid}, would have to be replaced, and it is in use, "
                f"with {other.sessions} session(s).",
                "Wait for them, or park them with `outboard deploy --force`."
                if _is_rival(other, target)
                else "Choose another --remote-port.",
            )
    for other in in_the_way:
        login.ask("stop", other.name)
    say(f"Starting the server on {target.host}.")
    login.ask("start", record | {"name": name}, arguments, paths, [])
    return _await(login, name, target.timeout_or(START_SECONDS))


def _await(login: Login, name: str, seconds: float) -> Server:
    login.ask("await_listening", name, seconds)
    found = survey(login)
    if server := next((each for each in found.servers if each.name == name), None):
        return server
    raise CannotDeploy(
        "The server exited just after it had started.", f"See {found.log} on the host."
    )


@contextlib.contextmanager
def locked(login: Login, say: Say) -> Iterator[None]:
    who = f"{origin()}, process {os.getpid()}"
    seconds = login.target.timeout_or(LOCK_SECONDS)
    deadline, announced = time.monotonic() + seconds, None
    while holder := login.ask("try_lock", who):
        if time.monotonic() > deadline:
            raise CannotDeploy(
                f"After {seconds:g} s, the lock on {login.target.host} is still held by {holder}.",
                "Let that deployment finish, or end it.",
            )
        if holder != announced:
            say(f"Waiting for another deployment. The lock is held by {holder}.")
        announced = holder
        time.sleep(random.uniform(0.2, 0.4))
    yield  # After an error the login is closed, and that drops the lock.
    login.ask("unlock")


def stop_servers(login: Login, say: Say) -> list[Server]:
    with locked(login, say):
        servers = survey(login).servers
        login.ask("stop_all")
        login.ask("stop_job_servers")
    return servers


def remove(
    login: Login, say: Say, confirm: Callable[[list[Server]], None]
) -> tuple[list[Server], list[str]]:
    """Return the servers that were stopped, and the paths that are left.

    `confirm` gets those that have clients, and raises to leave everything as it is.
    """
    with locked(login, say):
        login.ask("check_removal")
        servers = survey(login).servers
        confirm([server for server in servers if server.has_client])
        login.ask("end_all_sessions")
        login.ask("stop_all")
        login.ask("stop_job_servers")
        left: list[str] = login.ask("remove")
    return servers, left
