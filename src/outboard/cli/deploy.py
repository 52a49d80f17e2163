"""`outboard deploy`: put a server on a host, and look after it."""

import contextlib
import json
from typing import Annotated

import typer

from outboard.cli.output import say
from outboard.cli.serve import DEVICE_HELP, check_device
from outboard.cli.ssh_options import (
    Identity,
    IndexUrl,
    RemotePort,
    RemotePython,
    SshOptions,
    SshPort,
    Timeout,
    target_of,
)
from outboard.errors import CannotDeploy, OutboardError, printable
from outboard.remote import deployment
from outboard.remote.ssh import Login
from outboard.remote.target import Target
from outboard.remote.tunnel import Tunnel
from outboard.wire.handshake import TEST_MODE


def deploy(
    host: Annotated[str, typer.Argument(metavar="HOST", help="As you would give it to ssh.")],
    device: Annotated[str | None, typer.Option(callback=check_device, help=DEVICE_HELP)] = None,
    ssh_port: SshPort = None,
    identity: Identity = None,
    ssh_options: SshOptions = None,
    remote_port: RemotePort = None,
    remote_python: RemotePython = None,
    index_url: IndexUrl = None,
    timeout: Timeout = None,
    cache_gb: Annotated[
        float | None,
        typer.Option(min=0, max=1e6, help="The size of the upload cache. It starts at 20."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stop the servers that this replaces, even if in use.")
    ] = False,
    status: Annotated[bool, typer.Option("--status", help="Only say what is running.")] = False,
    logs: Annotated[bool, typer.Option("--logs", help="Print the end of the log.")] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="Stop the servers, and their sessions.")
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Stop them, and delete their files.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --status: print JSON.")] = False,
) -> None:
    """Install and start a server on a host, over SSH. The host remembers the options."""
    if status + logs + stop + remove > 1:
        raise typer.BadParameter("give only one of --status, --logs, --stop and --remove.")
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
    )
    if not (status or logs or stop or remove):
        raise typer.Exit(_deploy(target, force))
    with contextlib.closing(Login(target, say)) as login:
        if status:
            raise typer.Exit(_show_status(login, as_json))
        if logs:
            print(printable(login.ask("logs")).rstrip("\n") or "The log is empty.")
            return
        if remove:
            servers, left = deployment.remove(login, say, lambda busy: _confirm(busy, force))
        else:
            servers = deployment.stop_servers(login, say)
    sessions = sum(server.sessions for server in servers)
    print(f"Stopped {len(servers)} server(s), with {sessions} session(s).")
    if remove and left:
        raise CannotDeploy(
            "These could not be removed from the host:\n" + "\n".join(left),
            "\nCheck who owns them, and what still uses them. Then run this again.",
        )
    if remove:
        print("Removed all that deploying and its servers had made.")


def _confirm(busy: list[deployment.Server], force: bool) -> None:
    sessions = sum(server.sessions for server in busy)
    say(f"Programs are connected to {len(busy)} server(s) there, with {sessions} session(s).")
    with contextlib.suppress(typer.Abort):  # There is nobody to ask.
        if force or typer.confirm("End them? Their unsaved work is lost", err=True):
            return
    raise CannotDeploy("Nothing was stopped or removed.", "Wait for them, or add --force.")


def _deploy(target: Target, force: bool) -> int:
    try:
        with contextlib.closing(Tunnel(target, say, force)) as tunnel:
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
    if as_json:
        listed = [{name: getattr(server, name) for name in fields} for server in servers]
        print(json.dumps({"servers": listed, "log": found.log}))
    elif servers:
        for each in servers:
            about = f"{each.device}, torch {each.torch}, {each.sessions} session(s)"
            print(printable(f"LISTENING {each.address}  {about}, process {each.pid}"))
    else:
        for last in login.ask("logs").splitlines()[-3:]:
            say(last)
        say(
            f"No server is running. Its log is {found.log} on the host. `outboard deploy` starts "
            "one."
        )
        print("DEAD")
    return 0 if servers else 1
