"""`outboard lease`: run a command on GPUs of its own, and look after leases."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from outboard.cli.output import AsJson, say, show, show_json
from outboard.errors import BadSetting
from outboard.gpus import allocation
from outboard.leases import client, protocol
from outboard.leases.protocol import LeaseView, Snapshot
from outboard.leases.upkeep import KILL_SECONDS
from outboard.process.foreground import Program, command_for, run_program
from outboard.remote.agent.base import NOTE
from outboard.runs import unused
from outboard.units import duration_text, parse_duration

Wait = Annotated[bool, typer.Option("--wait", help="Queue, if the GPUs are not free.")]
For = Annotated[str | None, typer.Option("--for", metavar="LENGTH", help="How long, such as 4h.")]
Number = Annotated[int, typer.Argument(metavar="ID", min=1, max=2**31 - 1)]
leases = typer.Typer(rich_markup_mode=None)


def seconds_of(text: str | None) -> int | None:
    try:
        return None if text is None else parse_duration(text)
    except BadSetting as error:
        raise typer.BadParameter(str(error)) from None


def lease(
    program: Program,
    gpus: Annotated[int, typer.Option(min=1, max=1024, help="How many GPUs.")] = 1,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Run a command on free GPUs, and give them back when it ends.

    Also: `outboard lease list`, `outboard lease release ID` and `outboard lease renew ID`.
    """
    how = {"label": _name_of(program), "wait": wait, "seconds": seconds_of(length)}
    raise typer.Exit(run_leased(command_for(program), gpus, say, **how))


def _name_of(program: list[str]) -> str:
    """Only a file's name will do. Any other word may be a line of shell, or a secret."""
    scripts = (word for word in program[:3] if word.endswith(".py") and os.path.isfile(word))
    return os.path.basename(next(scripts, None) or shutil.which(program[0]) or "")


def run_leased(command: list[str], gpus: int, tell: Callable[[str], None], **how: Any) -> int:
    with (
        client.leasing(gpus, tell, **how) as granted,
        client.minding(granted, tell) as start_minding,
    ):
        return run_program(
            command,
            {allocation.MASK: ",".join(granted.gpus), allocation.LEASE: str(granted.id)},
            on_start=lambda _: start_minding(),
            # The program is the holder before it runs, so killing this process frees nothing.
            before_exec=lambda: client.ask(protocol.Bind(granted.id, os.getpid())),
        )


def lease_server(users_file: Path, gpus: int, wait: int, label: str, command: list[str]) -> None:
    """Run a server under a lease for one `outboard run --host`, until nobody uses it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=unused.end_when_unused, args=(users_file,), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def tell(line: str) -> None:
        print(NOTE + " ".join(line.split()), flush=True)

    raise typer.Exit(run_leased(command, gpus, tell, kind="remote", label=label, wait=bool(wait)))


def describe(each: LeaseView, seen: Snapshot) -> str:
    indices = ",".join(str(gpu.index) for gpu in seen.gpus if gpu.uuid in each.gpus)
    parts = [
        f"Lease {each.id}: {each.user}, {f'{each.kind} {each.label}'.strip()}",
        f"place {each.place} in the queue for {each.count} GPU(s)"
        if each.place
        else f"GPU {indices}",
        f"{each.state} since {time.strftime('%a %H:%M', time.localtime(each.since))}",
        each.seconds_left is not None and f"{duration_text(each.seconds_left)} left",
        each.idle_seconds and f"idle for {duration_text(each.idle_seconds)}",
        each.note,
    ]
    return "; ".join(part for part in parts if isinstance(part, str) and part)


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
    found, deadline = (
        client.ask(protocol.Release(number)).lease,
        time.monotonic() + KILL_SECONDS + 10,
    )
    while found and found.state != "ended":
        if time.monotonic() > deadline:
            say(f"Lease {number} is still stopping. `outboard host status` says why.")
            sys.exit(1)
        time.sleep(0.2)
        found = client.ask(protocol.Release(number)).lease
    show(f"Lease {number} has ended.")


@leases.command()
def renew(number: Number, length: For = None) -> None:
    """Start a lease's time again from now."""
    seen = client.ask(protocol.Renew(number, seconds_of(length)))
    assert seen.lease
    show(describe(seen.lease, seen))
