"""`outboard deploy`: put a server on a host, and look after it."""

import contextlib
import json
from typing import Annotated

import msgspec
import typer

from outboard.cli.output import confirm_loss, say
from outboard.cli.server_options import DEVICE_HELP, Imports, Keep, check_device
from outboard.cli.ssh_options import (
    Identity,
    IndexUrl,
    RemotePort,
    RemotePython,
    SshConfig,
    SshOptions,
    SshPort,
    Timeout,
    target_of,
)
from outboard.errors import CannotDeploy, OutboardError, printable
from outboard.remote import deployment
from outboard.remote.login import Login
from outboard.remote.target import Target
from outboard.remote.tunnel import Tunnel
from outboard.runs import managing
from outboard.units import duration_text, size_text
from outboard.wire.handshake import TEST_MODE


def deploy(
    host: Annotated[str, typer.Argument(metavar="HOST", help="As you would give it to ssh.")],
    device: Annotated[str | None, typer.Option(callback=check_device, help=DEVICE_HELP)] = None,
    ssh_port: SshPort = None,
    identity: Identity = None,
    ssh_options: SshOptions = None,
    ssh_config: SshConfig = None,
    remote_port: RemotePort = None,
    remote_python: RemotePython = None,
    index_url: IndexUrl = None,
    timeout: Timeout = None,
    cache_gb: Annotated[
        float | None,
        typer.Option(min=0, max=1e6, help="The size of the upload cache. It starts at 20."),
    ] = None,
    imports: Imports = None,
    keep: Keep = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stop the servers that this replaces, even if in use.")
    ] = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start the server again, as after a change there.")
    ] = False,
    end_session: Annotated[
        int | None, typer.Option(metavar="ID", min=1, help="End one session that --status shows.")
    ] = None,
    status: Annotated[bool, typer.Option("--status", help="Only say what is running.")] = False,
    logs: Annotated[bool, typer.Option("--logs", help="Print the end of the log.")] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="Stop the servers, and park their sessions.")
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Stop them, and delete their files.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --status: print JSON.")] = False,
) -> None:
    """Install and start a server on a host, over SSH. The host remembers the options."""
    if status + logs + stop + remove + restart + bool(end_session) > 1:
        raise typer.BadParameter(
            "give only one of --status, --logs, --restart, --end-session, --stop and --remove."
        )
    if as_json and not status:
        raise typer.BadParameter("--json goes with --status.")
    target = target_of(
        host,
        ssh_port,
        identity,
        tuple(ssh_options or ()),
        timeout,
        device,
        remote_port,
        remote_python,
        index_url,
        cache_gb,
        ssh_config,
        tuple(imports or ()),
        keep,
    )
    if not (status or logs or stop or remove or end_session):
        raise typer.Exit(_deploy(target, force, restart))
    with contextlib.closing(Login(target, say)) as login:
        if status:
            raise typer.Exit(_show_status(login, as_json))
        if logs:
            print(printable(login.ask("logs")).rstrip("\n") or "The log is empty.")
            return
        if end_session:
            login.ask("end_session", end_session)
            print(f"Session {end_session} has ended.")
            return
        if remove:
            servers, left = deployment.remove(login, say, lambda busy: _clear(login, busy, force))
        else:
            servers = deployment.stop_servers(login, say)
        parked = [] if remove else deployment.parked_sessions(login)
    sessions = sum(server.sessions for server in servers)
    print(f"Stopped {len(servers)} server(s), with {sessions} session(s).")
    if parked:
        print(f"{len(parked)} session(s) are parked. --status lists them.")
    if remove and left:
        raise CannotDeploy(
            "These could not be removed from the host:\n" + "\n".join(left),
            "\nCheck who owns them, and what still uses them. Then run this again.",
        )
    if remove:
        print("Removed all that deploying and its servers had made.")


def _clear(login: Login, busy: list[deployment.Server], force: bool) -> None:
    """Ask once about all that would be lost, and then remove the runs."""
    sessions = sum(server.sessions for server in busy)
    connected = (
        f"Programs are connected to {len(busy)} server(s) there, with {sessions} session(s)."
    )
    runs, first = login.ask("list_runs", None, True), [connected] if busy else []
    managing.remove_all(login, runs, lambda losses: confirm_loss([*first, *losses], force))


def _deploy(target: Target, force: bool, restart: bool) -> int:
    try:
        with contextlib.closing(Tunnel(target, say, force, restart)) as tunnel:
            facts = tunnel.check()
    except OutboardError as error:
        say(str(error))
        print("DEAD")
        return 1
    names = ", ".join(gpu.name for gpu in facts.gpus)
    say(TEST_MODE if facts.type == "cpu" else f"An operation ran on {names}.")
    say(f"Use it with: outboard run --host {target.host} SCRIPT")
    print(f"LISTENING {tunnel.server.address}")
    return 0


def _show_status(login: Login, as_json: bool) -> int:
    found = deployment.survey(login)
    fields = ("port", "pid", "device", "torch", "python", "sessions")
    servers = [server for server in found.servers if server.is_ready]
    sessions = deployment.sessions(login)
    parked = deployment.parked_sessions(login)
    clients = {each.pid: [s for s in sessions if s.server == each.pid] for each in servers}
    if as_json:
        listed = [
            {name: getattr(server, name) for name in fields}
            | {"torch": server.torch or None}
            | {"clients": msgspec.to_builtins(clients[server.pid])}
            for server in servers
        ]
        print(
            json.dumps({"servers": listed, "parked": msgspec.to_builtins(parked), "log": found.log})
        )
        return 0 if servers else 1
    for each in servers:
        serves = "the CUDA shim" if each.is_for_shim else f"torch {each.torch}"
        about = f"{each.device}, {serves}, {each.sessions} session(s)"
        print(printable(f"LISTENING {each.address}  {about}, process {each.pid}"))
        for session in clients[each.pid]:
            print(printable(_describe(session)))
    for resting in parked:
        print(printable(_describe_parked(resting)))
    if not servers:
        for last in login.ask("logs").splitlines()[-3:]:
            say(last.removeprefix("outboard: "))
        say(
            f"No server is running. Its log is {found.log} on the host. `outboard deploy` starts "
            "one."
        )
        print("DEAD")
    return 0 if servers else 1


def _whose(session: deployment.Session | deployment.Parked) -> str:
    return " ".join(f"{session.program or 'n/a'} from {session.origin or 'n/a'}".split())


def _describe_parked(session: deployment.Parked) -> str:
    return (
        f"PARKED session {session.id}: {_whose(session)}, {size_text(session.disk_bytes)} on disk, "
        f"parked {duration_text(session.parked_seconds)} ago, kept for another "
        f"{duration_text(session.seconds_left)}"
    )


def _describe(session: deployment.Session) -> str:
    whose = _whose(session)
    return (
        f"  session {session.id}: {whose}, {duration_text(session.age_seconds)} old, GPU memory "
        f"{size_text(session.gpu_bytes)}, RAM {size_text(session.ram_bytes)}"
    )
