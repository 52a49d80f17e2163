"""Run a task with its GPUs, in its place."""

import signal
import sys

from outboard.errors import ON_HOST
from outboard.process.foreground import run_program
from outboard.remote.target import Say
from outboard.runs import leftovers, servers
from outboard.runs.task import Ending, Gpus, OnHost, Place, Task, label_for

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)


def run(task: Task, gpus: Gpus, place: Place, say: Say) -> Ending:
    if isinstance(place, OnHost):
        from outboard.runs import managing  # A run that stays here starts sooner without it.

        return managing.start(task, gpus, place, say)
    with (
        servers.serving(gpus, place, say, label_for(task.words)) as variables,
        # A server that was running already can go on serving the program's children.
        leftovers.ending(variables, spares_the_living=isinstance(gpus.source, str)) as notes,
    ):
        command = task.command(sys.executable)
        exit_code = run_program(command, task.variables | variables | notes, say)
        if exit_code - 128 in _CRASHES and leftovers.has_had_session(notes):
            say(
                f"The program crashed ({signal.strsignal(exit_code - 128)}). A native CUDA "
                "extension, such as flash-attn or bitsandbytes, does that when it is given a "
                f"remote GPU's tensor, whose data_ptr() is no address on this machine. {ON_HOST}"
            )
        return Ending(exit_code)
