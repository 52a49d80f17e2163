"""Run a task with its GPUs, in its place."""

import sys

from outboard.process.foreground import run_program
from outboard.remote.target import Say
from outboard.runs import leftovers, servers
from outboard.runs.task import Ending, Gpus, OnHost, Place, Task


def run(task: Task, gpus: Gpus, place: Place, say: Say) -> Ending:
    if isinstance(place, OnHost):
        from outboard.runs import managing  # A run that stays here starts sooner without it.

        return managing.start(task, gpus, place, say)
    with (
        servers.serving(gpus, place, say) as variables,
        # A server that was running already can go on serving the program's children.
        leftovers.ending(variables, spares_the_living=isinstance(gpus.source, str)) as notes,
    ):
        command = task.command(sys.executable)
        return Ending(run_program(command, task.variables | variables | notes, say))
