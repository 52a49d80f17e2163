"""`outboard gpus`: which GPUs work, and who holds them."""

from typing import Annotated

import msgspec
import typer

from outboard.cli.output import AsJson, as_usage_error, numbered, say, show, show_json
from outboard.explain.causes import CAUSES
from outboard.gpus import freeing, survey
from outboard.gpus.records import Machine
from outboard.leases.withheld import withheld
from outboard.units import parse_size


def gpus(
    min_free: Annotated[
        str, typer.Option(metavar="SIZE", help="What a working GPU has free.")
    ] = "1GiB",
    no_probe: Annotated[
        bool, typer.Option("--no-probe", help="Ask NVML alone, and make no context.")
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=3600, metavar="SECONDS", help="How long a GPU may take to answer."
        ),
    ] = survey.SECONDS,
    free_mine: Annotated[
        bool, typer.Option("--free-mine", help="List your processes on GPUs, ask, and end them.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show each GPU's health, memory and holders. The exit code is 1 if none works."""
    with as_usage_error():
        min_free_bytes = parse_size(min_free)
    if free_mine:
        _free_mine(survey.read(timeout))
    machine = survey.survey(withheld(say), min_free_bytes, not no_probe, timeout)
    working = [gpu.index for gpu in machine.gpus if gpu.works]
    if as_json:
        listed = [msgspec.to_builtins(gpu) | {"works": gpu.works} for gpu in machine.gpus]
        show_json(msgspec.to_builtins(machine) | {"gpus": listed, "working": working})
    else:
        show("\n".join([*_render(machine), f"WORKING_GPUS={','.join(map(str, working))}"]))
    raise typer.Exit(0 if working else 1)


def _render(machine: Machine) -> list[str]:
    if machine.cause:
        cause = CAUSES[machine.cause]
        return [f"{cause.id}: {cause.summary} {machine.problem}", *numbered(cause.remedies), ""]
    return [
        f"Driver {machine.driver or 'n/a'}, CUDA {machine.cuda or 'n/a'}",
        *map(str, machine.gpus),
    ]


def _free_mine(machine: Machine) -> None:
    mine, elsewhere = freeing.my_holders(machine)
    if elsewhere:
        say(f"Left alone, as on other GPUs or in other jobs: {', '.join(map(str, elsewhere))}.")
    if not mine:
        say("No job of yours holds memory on these GPUs, so nothing is ended.")
        return
    say("\n".join(["These are yours:", *(f"  GPU {gpu.index}: {holder}" for gpu, holder in mine)]))
    if not typer.confirm("End them? Their unsaved work is lost", err=True):
        return
    ended = freeing.end(freeing.still_holding([holder for _, holder in mine]))
    say(f"Ended: {', '.join(map(str, ended)) or 'none, as they had gone'}.")
