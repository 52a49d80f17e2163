"""The options of every command that reaches a host by SSH."""

import re
from typing import Annotated, Any

import typer

from outboard.cli.output import as_usage_error
from outboard.remote.target import NO_PORT, Target


def _port(text: str) -> int:
    if not text.strip():
        return NO_PORT
    if not re.fullmatch(r"[0-9]{1,5}", text.strip()) or int(text) > 65535:
        raise typer.BadParameter("give a number from 0 to 65535, or '' for none.")
    return int(text)


SshPort = Annotated[int | None, typer.Option(min=1, max=65535, help="The host's SSH port.")]
Identity = Annotated[
    str | None, typer.Option("--identity", "-i", metavar="FILE", help="The SSH key to log in with.")
]
SshOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--ssh-option", "-o", metavar="NAME=VALUE", help="An option for ssh. Repeat it for more."
    ),
]
SshConfig = Annotated[
    str | None,
    typer.Option("--ssh-config", "-F", metavar="FILE", help="A configuration file for ssh."),
]
RemotePort = Annotated[
    int | None,
    typer.Option(
        parser=_port,
        metavar="PORT",
        help="A port on the host, in place of a private socket. 0 takes a free one.",
    ),
]
RemotePython = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A Python on the host. Nothing is installed in it."),
]
IndexUrl = Annotated[str | None, typer.Option(metavar="URL", help="A mirror for pip on the host.")]
Timeout = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", help="The longest wait for the login, the lock or the server's start."
    ),
]


def target_of(host: str, *fields: Any, **named: Any) -> Target:
    with as_usage_error():
        return Target(host.strip(), *fields, **named)
