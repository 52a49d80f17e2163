"""`outboard profile`: say where a training step's time goes."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import AsJson, numbered, say, show, show_json
from outboard.cli.programs import Program, command_for
from outboard.diagnose.profile.results import Profile
from outboard.diagnose.profile.running import run_profiled
from outboard.diagnose.profile.shares import KINDS, WARM_UP_STEPS
from outboard.units import size_text


def profile(
    program: Program,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="How many steps to trace.")] = 5,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new file for the trace, which Perfetto opens."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Trace a few steps of an unchanged training program, and name its bottleneck."""
    command = command_for(program)
    trace = (trace or Path(time.strftime("trace-%Y%m%d-%H%M%S.json"))).absolute()
    if trace.exists() or not os.access(trace.parent, os.W_OK):
        raise typer.BadParameter(
            f"{trace} exists, or cannot be written. Name another with --trace."
        )
    say(
        f"Tracing steps {WARM_UP_STEPS + 1} to {WARM_UP_STEPS + steps}. The result comes at the "
        "end: Ctrl-C after them is fine."
    )
    code, found = run_profiled(command, steps, trace, as_json, say)
    if found is None:
        raise typer.Exit(code or 1)
    show_json(found) if as_json else show(_render(found))
    raise typer.Exit(code)


def _render(found: Profile) -> str:
    lines = ["", "rank  ms a step" + "".join(f"{kind:>15}" for kind in KINDS)]
    for each in found.ranks:
        shares = "".join(f"{each.shares[kind]:15.0%}" for kind in KINDS)
        lines.append(f"{each.rank:4}{1e3 * each.step_seconds:11.1f}{shares}")
    for gpu in found.gpus:
        busy = "n/a" if gpu.mean_utilization is None else f"{gpu.mean_utilization:.0f}%"
        lines.append(
            f"GPU {gpu.index}: {busy} busy over the run, with at most "
            f"{size_text(gpu.peak_used_bytes)} in use"
        )
    verdict = f"{found.cause}: {found.summary}" if found.cause else found.summary
    return "\n".join(
        [*lines, "", verdict, *numbered(found.remedies), "", f"Open {found.trace} in Perfetto."]
    )
