"""`outboard launch`: start a script on every GPU, with the launcher that is there."""

import os
import shlex
from typing import Annotated

import typer

from outboard.cli.output import say, show
from outboard.cli.programs import Program, command_for
from outboard.cli.watch import tell
from outboard.cluster import launching
from outboard.cluster.launchers import MAX_RANKS
from outboard.diagnose.watch.running import run_watched

Nodes = Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, help="How many nodes.")]
GpusPerNode = Annotated[
    int | None, typer.Option(min=1, max=1024, help="How many GPUs, and so ranks, on each node.")
]
_QUIET_SECONDS = 120


def launch(
    program: Program,
    nodes: Nodes = None,
    gpus_per_node: GpusPerNode = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the command.")] = False,
) -> None:
    """Start a script on every GPU of this machine or job, and explain a failure."""
    command_for(program)
    planned = launching.plan(program, nodes, gpus_per_node, os.environ)
    settings = (f"{name}={shlex.quote(value)}" for name, value in planned.variables.items())
    line = " ".join([*settings, shlex.join(planned.command)])
    for note in planned.notes:
        say(note)
    if dry_run:
        show(line)
        return
    say(line)
    ended = run_watched(planned.command, planned.variables, say, _QUIET_SECONDS)
    tell(ended, ["outboard", "launch", *program])
    raise typer.Exit(launching.exit_code_of(planned, ended.exit_code, ended.run.tail))
