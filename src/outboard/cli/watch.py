"""`outboard watch`: run a command, explain its failure, and perhaps try another GPU."""

import contextlib
import json
import shlex
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli import explain, gpus
from outboard.cli.output import say
from outboard.diagnose.report import writing as report
from outboard.diagnose.watch import retry, stacks
from outboard.diagnose.watch.inputs import Input
from outboard.diagnose.watch.stalls import StallWatch
from outboard.diagnose.watch.tap import TAIL_BYTES, Tap
from outboard.diagnose.watch.width import Width
from outboard.explain.explanations import Explanation, conclude, explain_text, of_cause
from outboard.gpus import allocation
from outboard.process.foreground import Program, command_for, run_program

QUIET_SECONDS = 30.0
_STOPS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}


@dataclass(frozen=True)
class Watched:
    run: report.Run
    exit_code: int
    told: Explanation | None  # None if it succeeded, or was told to stop.
    gpus: int | None  # How many it is made for, if that is known.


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
    command, failed = command_for(program), set[int]()
    variables: dict[str, str] = {}
    repeated = Input() if may_retry else None
    for attempt in range(retry.MAX_RETRIES + 1):
        ended = run_watched(command, variables, quiet_seconds, repeated)
        tell(ended, program)
        if not (repeated and ended.told) or attempt == retry.MAX_RETRIES:
            break
        move = retry.choose(ended.told, variables, ended.gpus, failed)
        if move is None:
            say("Not running it again: another GPU would not help.")
            break
        if not move.gpus:
            why = f"it had {move.count} GPUs, and only {len(move.spare)} would work"
            why = why if move.count > 1 else "no other GPU works"
            say("\n".join([f"Not running it again: {why}.", *map(gpus.describe, move.unfit)]))
            break
        if repeated.problem:
            say(f"Not running it again: its input cannot be repeated, as {repeated.problem}.")
            break
        variables = allocation.variables_for(move.gpus)
        chosen, spare = (
            ", ".join(str(gpu.index) for gpu in some) for some in (move.gpus, move.spare)
        )
        also = f" Also free: GPU {spare}." if spare else ""
        say(
            f"Running it again on GPU {chosen}: "
            f"{allocation.MASK}={variables[allocation.MASK]}.{also}"
        )
    raise typer.Exit(ended.exit_code)


def run_watched(
    command: list[str],
    variables: dict[str, str],
    quiet_seconds: float = QUIET_SECONDS,
    repeated: Input | None = None,
    outputs: tuple[int, int] = (1, 2),
) -> Watched:
    """With an input that can be `repeated`, this is one of several tries."""
    tap, signals, remote = Tap(outputs), set[int](), {}
    with (
        tempfile.TemporaryDirectory(prefix="outboard-", ignore_cleanup_errors=True) as name,
        repeated.given() if repeated else contextlib.nullcontext((None, None)) as (stdin, feed),
    ):
        stalls = StallWatch(tap, Path(name), variables, quiet_seconds, bool(repeated), say)
        width = Width(Path(name))

        def start(pid: int) -> None:
            tap.start()
            stalls.start(pid)
            if feed:
                feed()
                width.start(pid)

        every = variables | stacks.variables_for(Path(name))
        code = run_program(
            command, every, (tap.stdout, tap.stderr), start, signals.add, stdin=stdin
        )
        stalls.finish()
        tap.finish()
        count = width.finish(tap.tail)
        with contextlib.suppress(OSError, ValueError):
            remote = json.loads(Path(name, "remote.json").read_text())
    told, ranks = None, count and max(count, tap.findings.ranks)
    if isinstance(tap.write_error, BrokenPipeError):  # Its reader has left, as `head` does.
        code = code or 128 + signal.SIGPIPE
    elif tap.write_error:
        say(f"The command's output was lost: {tap.write_error.strerror}. Check where it goes.")
        code = code or 1
    elif code != 0 and not signals & _STOPS:
        told = retry.with_this_machine(conclude(tap.findings), variables, ranks)
        if stalls.hung_on:
            told = of_cause("gpu-unresponsive", f"The job hung on GPU {stalls.hung_on.index}.")
        elif code > 128 and not told.cause:  # A process that a signal kills prints nothing.
            by_signal = explain_text(f"exit code {128 - code}").cause
            told = of_cause(by_signal, f"It died of signal {code - 128}.") if by_signal else told
    tail = report.tail_of(tap.tail, len(tap.tail) == TAIL_BYTES)
    run = report.Run(shlex.join(command), code, time.strftime("%Y-%m-%d %H:%M"), told, tail, remote)
    if told:
        report.remember(run)
    return Watched(run, code, told, ranks)


def tell(ended: Watched, program: list[str]) -> None:
    if ended.told:
        say(f"The command failed, with exit code {ended.exit_code}.\n{explain.render(ended.told)}")
        if ended.told.cause in (
            "device-side-assert",
            "illegal-memory-access",
            "cuda-library-error",
        ):
            say(
                "To see the true line, run: CUDA_LAUNCH_BLOCKING=1 outboard watch -- "
                f"{shlex.join(program)}"
            )
