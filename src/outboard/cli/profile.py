"""`outboard profile`: say where a training step's time goes."""

import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from outboard import settings
from outboard.cli.output import AsJson, numbered, say, show, show_json
from outboard.diagnose.profile.results import Profile, Sampler, collect
from outboard.diagnose.profile.shares import KINDS, WARM_UP_STEPS
from outboard.errors import BadSetting
from outboard.gpus.records import size_text
from outboard.process.foreground import Program, command_for, run_program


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
    command, sampler = command_for(program), Sampler()
    trace = (trace or Path(time.strftime("trace-%Y%m%d-%H%M%S.json"))).absolute()
    if trace.exists() or not os.access(trace.parent, os.W_OK):
        raise typer.BadParameter(
            f"{trace} exists, or cannot be written. Name another with --trace."
        )
    say(
        f"Tracing steps {WARM_UP_STEPS + 1} to {WARM_UP_STEPS + steps}. The result comes at the "
        "end: Ctrl-C after them is fine."
    )
    # Beside the trace, where other nodes can most likely write too.
    with tempfile.TemporaryDirectory(
        prefix=".outboard-", dir=trace.parent, ignore_cleanup_errors=True
    ) as folder:
        variables = {settings.PROFILE.name: f"{steps} {folder}", **settings.startup_path()}
        code = run_program(
            command, variables, (2 if as_json else None, None), lambda _: sampler.start()
        )
        try:
            found = collect(Path(folder), trace, sampler.finish())
        except (BadSetting, OSError) as error:
            say(str(error) if isinstance(error, BadSetting) else f"Cannot write {trace}: {error}.")
            raise typer.Exit(code or 1) from None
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
