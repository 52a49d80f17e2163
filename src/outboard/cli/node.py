"""The private commands that a batch job of `outboard run` runs on its node."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import say
from outboard.cluster.requeueing import Requeuer
from outboard.process.foreground import run_program
from outboard.runs.job_server import serve_in_job


def node_server(folder: Path, requeue: int, command: list[str]) -> None:
    (requeuer := Requeuer(requeue, os.environ, say)).start()
    code = serve_in_job(folder, command, requeuer.is_first_warning, say)
    requeuer.finish()
    raise typer.Exit(code)


def node_run(command: list[str], requeue: Annotated[int, typer.Option()]) -> None:
    def is_dropped(pid: int, number: int) -> bool:
        if number == signal.SIGUSR1:
            return not requeuer.is_first_warning()
        return number == signal.SIGTERM and "SLURM_JOB_ID" in os.environ  # It has had its own.

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # A program with no handler runs to the limit.
    (requeuer := Requeuer(requeue, os.environ, say)).start()
    code = run_program(command, {}, say, on_signal=is_dropped)
    requeuer.finish()
    raise typer.Exit(code)
