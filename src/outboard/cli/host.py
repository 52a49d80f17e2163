"""`outboard host`: run the lease daemon, and look after the host."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from outboard import settings
from outboard.cli.lease import describe, seconds_of
from outboard.cli.output import AsJson, say, show, show_json
from outboard.leases import client, daemon, protocol
from outboard.leases.workspaces import disagreements

host = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Share this host's GPUs among its users."
)
WhichGpu = Annotated[
    str | None, typer.Argument(metavar="[GPU]", help="An index or a UUID. None means all.")
]


@host.command()
def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, /etc/outboard/host.toml.")
    ] = None,
) -> None:
    """Hand out leases to every user of this host."""
    daemon.Daemon(config or settings.HOST_CONFIG.read(), say).serve(
        lambda path: show(f"LISTENING {path}")
    )


@host.command()
def unit() -> None:
    """Print the daemon's systemd unit."""
    text = Path(daemon.__file__).with_name("outboard-host.service").read_text()
    show(text.replace("@PYTHON@", f'"{sys.executable}"').rstrip())


@host.command()
def status(as_json: AsJson = False) -> None:
    """Show the allocations. The exit code is 1 if GPUs or containers disagree with them."""
    seen = client.ask(protocol.Look(is_fresh=True))
    alerts, notes = disagreements(seen)
    _render(msgspec.structs.replace(seen, alerts=seen.alerts + alerts), as_json)
    for note in notes:
        say(note)
    raise typer.Exit(1 if seen.alerts or alerts else 0)


def _render(seen: protocol.Snapshot, as_json: bool = False) -> None:
    client.warn_of(seen, say)
    if as_json:
        show_json(public(seen))
        return
    lines = [
        f"GPU {gpu.index}  {gpu.name or 'n/a'}  {gpu.reason or gpu.state}" for gpu in seen.gpus
    ]
    lines += [describe(each, seen) for each in seen.leases + seen.queue]
    show("\n".join(lines + [f"Alert: {alert}" for alert in seen.alerts]))


def public(seen: protocol.Snapshot) -> dict[str, object]:
    return {name: getattr(seen, name) for name in ("gpus", "leases", "queue", "alerts")}


@host.command()
def drain(
    gpu: WhichGpu = None,
    reason: Annotated[str, typer.Option(help="Those who wait are told this.")] = "maintenance",
    deadline: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="End its lease after this long.")
    ] = None,
) -> None:
    """Grant no new leases on a GPU."""
    reason = reason.encode(errors="replace").decode()
    if max(len(reason), len(gpu or "")) > 200:
        raise typer.BadParameter("a reason or a GPU may have 200 characters.")
    _render(client.ask(protocol.Drain(gpu, reason, seconds_of(deadline))))


@host.command()
def resume(gpu: WhichGpu = None) -> None:
    """Undo a drain."""
    _render(client.ask(protocol.Drain(gpu, None)))
