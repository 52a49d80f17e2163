"""`outboard launch`: start a script on every GPU, with the launcher that is there."""

import os
import shlex
import signal
from typing import Annotated

import typer

from outboard.cli.job_options import GpusPerNode, Nodes, Requeue
from outboard.cli.output import say, show
from outboard.cli.programs import Program, command_for
from outboard.cli.watch import tell
from outboard.cluster import launching, requeueing
from outboard.diagnose.watch.running import run_watched

_QUIET_SECONDS = 120
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


def launch(
    program: Program,
    nodes: Nodes = None,
    gpus_per_node: GpusPerNode = None,
    requeue: Requeue = None,
    quiet_seconds: Annotated[
        float | None,
        typer.Option(min=0.1, metavar="SECONDS", help="Look into a silence this long, not 120."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the command.")] = False,
) -> None:
    """Start a script on every GPU of this machine or job, and explain a failure."""
    command_for(program)
    for number in _WARNINGS:  # torchrun inherits this, and so outlives one that reaches it too.
        signal.signal(number, signal.SIG_IGN)
    planned = launching.plan(program, nodes, gpus_per_node, os.environ, requeue is not None)
    settings = (f"{name}={shlex.quote(value)}" for name, value in planned.variables.items())
    line = " ".join([*settings, shlex.join(planned.command)])
    for note in planned.notes:
        say(note)
    if dry_run:
        show(line)
        return
    requeuer = None if requeue is None else requeueing.Requeuer(requeue, os.environ, say)

    def takes_signal(pid: int, number: int) -> bool:
        if number == signal.SIGUSR1 and requeuer and not requeuer.is_first_warning():
            return True
        if is_ours := number in _WARNINGS and planned.is_local:
            launching.warn_ranks(pid, number)
        return is_ours

    if restarts := requeueing.restarts(os.environ):
        say(f"This is run {restarts + 1} of the job.")
    say(line)
    if requeuer:
        requeuer.start()
    ended = run_watched(
        *(planned.command, planned.variables, say, quiet_seconds or _QUIET_SECONDS),
        takes_signal=takes_signal,
        yields_to_outer=quiet_seconds is None,
    )
    if not (requeuer and requeuer.finish()):
        tell(ended, ["outboard", "launch", *program])
    raise typer.Exit(launching.exit_code_of(planned, ended.exit_code, ended.run.tail))
