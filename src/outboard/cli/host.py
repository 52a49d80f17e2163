"""`outboard host`: run the lease daemon, and look after the host."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from outboard import settings
from outboard.cli.lease import describe, seconds_of
from outboard.cli.output import AsJson, say, show, show_json
from outboard.errors import BadSetting
from outboard.leases import client, daemon, policy, protocol
from outboard.leases.workspaces import disagreements

host = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Share this host's GPUs among its users."
)
_CHART_WIDTH = 22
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
    """Show the allocations. The exit code is 1 if a GPU is faulty, or disagrees with them."""
    seen = client.ask(protocol.Look(is_fresh=True))
    alerts, notes = disagreements(seen)
    _render(msgspec.structs.replace(seen, alerts=seen.alerts + alerts), as_json)
    with contextlib.suppress(BadSetting):  # There is none, or it is a later release's.
        notes += policy.load(settings.HOST_CONFIG.read()).unknown_names()
    for note in notes:
        say(note)
    raise typer.Exit(1 if seen.alerts or alerts else 0)


def _render(seen: protocol.Snapshot, as_json: bool = False) -> None:
    client.warn_of(seen, say)
    if as_json:
        show_json(public(seen))
        return
    lines = [
        "  ".join([f"GPU {gpu.index}", gpu.name or "n/a", *sensors(gpu), gpu.reason or gpu.state])
        for gpu in seen.gpus
    ]
    lines += [describe(each, seen) for each in seen.leases + seen.queue]
    show("\n".join(lines + [f"Alert: {alert}" for alert in seen.alerts]))


def sensors(gpu: protocol.GpuView) -> list[str]:
    readings = ((gpu.temperature_celsius, "C"), (gpu.power_watts, "W"))
    return ["n/a" if value is None else f"{value:.0f} {unit}" for value, unit in readings]


@host.command()
def usage(
    since: Annotated[str, typer.Option(metavar="LENGTH", help="How far to look back.")] = "30d",
    as_json: AsJson = False,
) -> None:
    """Show the GPU hours that each user has held and really used, and the time spent waiting."""
    seconds = seconds_of(since) or 0
    users = client.ask(protocol.Usage(seconds)).usage
    if as_json:
        return show_json({"since": time.time() - seconds, "users": users})
    most = max((each.held_gpu_hours for each in users), default=0) or 1
    lines = [f"{'USER':16} {'LEASES':>7} {'HELD, H':>9} {'USED, H':>9} {'WAITED, H':>9}"]
    for each in users:
        hours = (each.held_gpu_hours, each.used_gpu_hours, each.waited_hours)
        held, used = (round(_CHART_WIDTH * (n or 0) / most) for n in hours[:2])
        figures = " ".join(f"{'n/a':>9}" if n is None else f"{n:9.1f}" for n in hours)
        lines.append(f"{each.user:16} {each.leases:7} {figures}  {'#' * used}{'.' * (held - used)}")
    lines.append("In the chart, # is used, and . is only held.")
    if (unrecorded := sum(each.unrecorded_gpu_hours for each in users)) >= 0.05:
        lines.append(f"Of the hours held, {unrecorded:.1f} have no record of their use.")
    show("\n".join(lines) if users else "No GPU was leased in that time.")


@host.command()
def metrics() -> None:
    """Print the host's state in Prometheus's text format."""
    from outboard.leases.metrics import text_of

    show(text_of(client.ask(protocol.Look(is_fresh=True))).rstrip())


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
