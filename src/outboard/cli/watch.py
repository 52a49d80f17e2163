"""`outboard watch`: run a command, explain its failure, and perhaps try another GPU."""

import functools
import shlex
from typing import Annotated

import typer

from outboard.cli import explain
from outboard.cli.output import say
from outboard.cli.programs import Program, command_for
from outboard.diagnose.watch.running import QUIET_SECONDS, Watched, run_watched, run_with_retries
from outboard.explain.causes import CAUSES


def watch(
    program: Program,
    may_retry: Annotated[
        bool, typer.Option("--retry", help="If the GPU was at fault, run again on one that works.")
    ] = False,
    quiet_seconds: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="Look into a silence this long.")
    ] = QUIET_SECONDS,
) -> None:
    """Run a command with its output untouched, and explain a failure or a stall."""
    command, on_end = command_for(program), functools.partial(tell, program=program)
    if may_retry:
        ended = run_with_retries(command, say, quiet_seconds, on_end)
    else:
        on_end(ended := run_watched(command, {}, say, quiet_seconds))
    raise typer.Exit(ended.exit_code)


def tell(ended: Watched, program: list[str]) -> None:
    if ended.diagnosis:
        text = explain.render(ended.diagnosis)
        say(f"The command failed, with exit code {ended.exit_code}.\n{text}")
        if ended.diagnosis.cause and CAUSES[ended.diagnosis.cause].is_reported_late:
            say(
                "To see the true line, run: CUDA_LAUNCH_BLOCKING=1 outboard watch -- "
                f"{shlex.join(program)}"
            )
