"""`outboard lease`: run a command on GPUs of its own, and look after leases."""

import difflib
import shutil
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from outboard.cli.output import AsJson, as_usage_error, say, show, show_json
from outboard.cli.programs import Program, command_for
from outboard.leases import client, protocol
from outboard.leases.protocol import LeaseView, Snapshot
from outboard.runs import leased
from outboard.runs.task import label_for
from outboard.units import duration_text, parse_duration, size_text

Wait = Annotated[bool, typer.Option("--wait", help="Queue, if the GPUs are not free.")]
For = Annotated[str | None, typer.Option("--for", metavar="LENGTH", help="How long, such as 4h.")]
GpuMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Share each GPU, and take this much, such as 10G."),
]
Mig = Annotated[
    str | None, typer.Option(metavar="PROFILE", help="Take one MIG instance, such as 1g.10gb.")
]
Number = Annotated[int, typer.Argument(metavar="ID", min=1, max=2**31 - 1)]
SUBCOMMANDS = ("list", "ls", "release", "renew")
leases = typer.Typer(rich_markup_mode=None)


def seconds_of(text: str | None) -> int | None:
    with as_usage_error():
        return None if text is None else parse_duration(text)


def part_of(memory: str | None, mig: str | None) -> dict[str, Any]:
    with as_usage_error():
        return client.part_of(memory, mig)


def lease(
    program: Program,
    gpus: Annotated[int, typer.Option(min=1, max=1024, help="How many GPUs.")] = 1,
    gpu_memory: GpuMemory = None,
    mig: Mig = None,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Run a command on free GPUs, and give them back when it ends.

    Also: `outboard lease list`, `outboard lease release ID` and `outboard lease renew ID`.
    """
    if not (program[0].endswith(".py") or shutil.which(program[0])):
        alike = difflib.get_close_matches(program[0], SUBCOMMANDS, 1)
        if alike or program[0] in ("status", "help"):
            meant = next(iter(alike), "list")
            raise typer.BadParameter(f"there is no {program[0]!r}. Did you mean `lease {meant}`?")
    request: dict[str, Any] = {
        **part_of(gpu_memory, mig),
        "label": label_for(program),
        "wait": wait,
        "seconds": seconds_of(length),
    }
    raise typer.Exit(leased.run_leased(command_for(program), gpus, say, **request))


def lease_server(
    users_file: Path, gpus: int, wait: int, label: str, memory: str, mig: str, command: list[str]
) -> None:
    """Run a server under a lease, for one `outboard run --host`."""
    request = {"label": label, "wait": bool(wait), **part_of(memory, mig)}
    raise typer.Exit(leased.run_leased_server(command, users_file, gpus, **request))


def lease_run(
    gpus: int, wait: int, label: str, memory: str, mig: str, started_file: Path, command: list[str]
) -> None:
    """Run a program under a lease, for one `outboard run --on-host`."""
    request: dict[str, Any] = {"label": label, "wait": bool(wait), **part_of(memory, mig)}
    raise typer.Exit(leased.run_leased(command, gpus, say, started_file.touch, **request))


def gpus_of(lease: LeaseView, seen: Snapshot) -> list[protocol.GpuView]:
    return [gpu for gpu in seen.gpus if gpu.uuid in lease.gpus or lease.id in gpu.leases]


def describe(each: LeaseView, seen: Snapshot) -> str:
    indices = ",".join(str(gpu.index) for gpu in gpus_of(each, seen))
    part = each.mig or (each.gpu_memory_bytes and size_text(each.gpu_memory_bytes))
    parts = [
        f"Lease {each.id}: {each.user}, {f'{each.kind} {each.label}'.strip()}",
        f"place {each.place} in the queue for {each.count} GPU(s)"
        if each.place
        else f"GPU {indices}",
        part,
        f"{each.state} since {time.strftime('%a %H:%M', time.localtime(each.since))}",
        each.seconds_left is not None and f"{duration_text(each.seconds_left)} left",
        each.idle_seconds and f"idle for {duration_text(each.idle_seconds)}",
        each.note,
    ]
    return "; ".join(part for part in parts if isinstance(part, str) and part)


@leases.command("ls", hidden=True)
@leases.command("list")
def list_leases(as_json: AsJson = False) -> None:
    """Show the leases and the queue."""
    seen = client.ask(protocol.Look(is_fresh=True))
    client.warn_of(seen, say)
    if as_json:
        show_json({"leases": seen.leases, "queue": seen.queue})
    else:
        show(
            "\n".join(describe(each, seen) for each in seen.leases + seen.queue)
            or "There are no leases."
        )


@leases.command()
def release(number: Number) -> None:
    """End a lease of yours, and stop what runs on it."""
    if not client.release(number):
        say(f"Lease {number} is still stopping. `outboard host status` says why.")
        raise typer.Exit(1)
    show(f"Lease {number} has ended.")


@leases.command()
def renew(number: Number, length: For = None) -> None:
    """Start a lease's time again from now."""
    seen = client.ask(protocol.Renew(number, seconds_of(length)))
    assert seen.lease
    show(describe(seen.lease, seen))
