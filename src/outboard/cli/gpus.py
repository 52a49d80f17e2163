"""`outboard gpus`: which GPUs work, and who holds them."""

import os
import re
from typing import Annotated

import msgspec
import typer

from outboard.cli.output import AsJson, numbered, say, show, show_json
from outboard.explain.causes import CAUSES
from outboard.gpus import allocation, holders, survey
from outboard.gpus.records import Gpu, Holder, Machine, size_text

_MAX_BARE_GIB = 255  # A larger number was meant in some other unit.


def _size(text: str) -> int:
    found = re.fullmatch(
        r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(?:i?b)?|(b))?", text.strip().lower()
    )
    if not found or (not (found[2] or found[3]) and float(found[1]) > _MAX_BARE_GIB):
        raise typer.BadParameter(
            f"--min-free is {text[:40]!r}. Give a size and its unit: 500MiB, 8GiB."
        )
    return int(float(found[1]) * 1024 ** "bkmgt".index(found[2] or found[3] or "g"))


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
    min_free_bytes = _size(min_free)
    if free_mine:
        _free_mine(survey.read(timeout))
    machine = survey.survey(min_free_bytes, not no_probe, timeout)
    working = [gpu.index for gpu in machine.gpus if gpu.works]
    if as_json:
        listed = [msgspec.to_builtins(gpu) | {"works": gpu.works} for gpu in machine.gpus]
        show_json(msgspec.to_builtins(machine) | {"gpus": listed, "working": working})
    else:
        show("\n".join([*_render(machine), f"WORKING_GPUS={','.join(map(str, working))}"]))
    raise typer.Exit(0 if working else 1)


def describe(gpu: Gpu) -> str:
    busy = "n/a" if gpu.utilization is None else f"{gpu.utilization}%"
    memory = f"{size_text(gpu.free_bytes)} free of {size_text(gpu.total_bytes)}"
    health = "works" if gpu.works else f"{gpu.problem} ({gpu.cause})"
    line = f"GPU {gpu.index}  {gpu.name or 'n/a'}  {memory}  {busy} busy  {health}"
    return "\n".join([line, *(f"    {holder}" for holder in gpu.holders)])


def _render(machine: Machine) -> list[str]:
    if machine.cause:
        cause = CAUSES[machine.cause]
        return [f"{cause.id}: {cause.summary} {machine.problem}", *numbered(cause.remedies), ""]
    return [
        f"Driver {machine.driver or 'n/a'}, CUDA {machine.cuda or 'n/a'}",
        *map(describe, machine.gpus),
    ]


def _free_mine(machine: Machine) -> None:
    held = [(gpu, holder) for gpu in machine.gpus for holder in gpu.holders]
    mine = [(gpu, holder) for gpu, holder in held if holder.is_mine and holder.kind == "compute"]
    elsewhere = _of_other_jobs(machine, mine)
    mine = [(gpu, holder) for gpu, holder in mine if holder.pid not in elsewhere]
    if elsewhere:
        say(f"Left alone, as on other GPUs or in other jobs: {', '.join(map(str, elsewhere))}.")
    if not mine:
        say("No job of yours holds memory on these GPUs, so nothing is ended.")
        return
    say("\n".join(["These are yours:", *(f"  GPU {gpu.index}: {holder}" for gpu, holder in mine)]))
    if not typer.confirm("End them? Their unsaved work is lost", err=True):
        return
    still = {holder.pid for gpu in survey.read().gpus for holder in gpu.holders}
    ended = holders.end(list({h.pid: h for _, h in mine if h.pid in still}.values()))
    say(f"Ended: {', '.join(map(str, ended)) or 'none, as they had gone'}.")


def _of_other_jobs(machine: Machine, mine: list[tuple[Gpu, Holder]]) -> list[int]:
    ours = allocation.allocated(machine.gpus, os.environ)
    if allocation.MASK in os.environ and not allocation.job_of(os.environ):
        ours = survey.visible(machine.gpus)
    return sorted({h.pid for gpu, h in mine if gpu not in ours or not holders.is_of_this_job(h)})
