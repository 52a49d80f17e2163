"""Run a command under watch: explain its failure, and perhaps try it again on another GPU."""

import contextlib
import json
import shlex
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from outboard.diagnose.report import writing as report
from outboard.diagnose.watch import folders, masks, retry
from outboard.diagnose.watch.inputs import Input
from outboard.diagnose.watch.stalls import StallWatch
from outboard.diagnose.watch.tap import TAIL_BYTES, Tap
from outboard.diagnose.watch.width import Width
from outboard.explain.explanations import Explanation, conclude, of_cause, with_exit_code
from outboard.gpus import allocation
from outboard.process.foreground import run_program

QUIET_SECONDS = 30.0
_STOPS = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP}


@dataclass(frozen=True)
class Watched:
    run: report.ReportedRun
    exit_code: int
    diagnosis: Explanation | None  # None if it succeeded, or was told to stop.
    gpus: int | None  # How many it is made for, if that is known.
    own_mask: str | None  # One that the program has set for itself.


def run_with_retries(
    command: list[str],
    say: Callable[[str], None],
    quiet_seconds: float,
    on_end: Callable[[Watched], None],
) -> Watched:
    """Return the last try. `on_end` gets each try as it ends."""
    variables = masks.in_command(command)
    repeated, failed = Input(), set[int]()
    for attempt in range(retry.MAX_RETRIES + 1):
        on_end(ended := run_watched(command, variables, say, quiet_seconds, repeated))
        if not ended.diagnosis or attempt == retry.MAX_RETRIES:
            break
        if attempt and ended.own_mask:
            say(
                f"That did not run where it was sent: the program sets {allocation.MASK}="
                f"{ended.own_mask} itself. Take that line out."
            )
            break
        move = retry.choose(ended.diagnosis, variables, ended.gpus, failed)
        if move is None:
            say("Not running it again: another GPU would not help.")
            break
        if not move.gpus:
            why = f"it had {move.count} GPUs, and only {len(move.spare)} would work"
            why = why if move.count > 1 else "no other GPU works"
            say("\n".join([f"Not running it again: {why}.", *map(str, move.unfit)]))
            break
        if repeated.problem:
            say(f"Not running it again: its input cannot be repeated, as {repeated.problem}.")
            break
        variables = allocation.variables_for(move.gpus)
        command = masks.replaced(command, variables)
        chosen, spare = (
            ", ".join(str(gpu.index) for gpu in some) for some in (move.gpus, move.spare)
        )
        also = f" Also free: GPU {spare}." if spare else ""
        say(
            f"Running it again on GPU {chosen}: "
            f"{allocation.MASK}={variables[allocation.MASK]}.{also}"
        )
    return ended


def run_watched(
    command: list[str],
    variables: dict[str, str],
    say: Callable[[str], None],
    quiet_seconds: float = QUIET_SECONDS,
    repeated: Input | None = None,
    outputs: tuple[int, int] = (1, 2),
    takes_signal: Callable[[int, int], bool] = lambda pid, number: False,
    yields_to_outer: bool = False,
) -> Watched:
    """With an input that can be `repeated`, this is one of several tries.

    With `yields_to_outer`, a `watch` around this one looks into stalls alone.
    """
    tap, signals, remote = Tap(outputs), set[int](), {}
    with (
        folders.making(quiet_seconds) as made,
        repeated.given() if repeated else contextlib.nullcontext((None, None)) as (stdin, feed),
    ):
        stalls = StallWatch(tap, made, variables, quiet_seconds, bool(repeated), say)
        width = Width(made.local)

        def start(pid: int) -> None:
            tap.start()
            if not (made.is_inherited and yields_to_outer):
                stalls.start(pid)
            if feed:
                feed()
                width.start(pid)

        def on_signal(pid: int, number: int) -> bool:
            signals.add(number)
            return takes_signal(pid, number)

        every, streams = variables | made.variables, (tap.stdout, tap.stderr)
        code = run_program(command, every, say, streams, start, on_signal, stdin=stdin)
        stalls.finish()
        tap.finish()
        count, own_mask = width.finish(tap.tail), masks.strayed(made.local, variables)
        with contextlib.suppress(OSError, ValueError):
            remote = json.loads((made.local / "remote.json").read_text())
    diagnosis, ranks = None, count and max(count, tap.findings.ranks)
    if isinstance(tap.write_error, BrokenPipeError):  # The reader has left, as `head` does.
        code = code or 128 + signal.SIGPIPE
    elif tap.write_error:
        say(f"The command's output was lost: {tap.write_error.strerror}. Check where it goes.")
        code = code or 1
    elif code != 0 and not signals & _STOPS:
        used = (
            variables
            | masks.in_command(command)
            | ({allocation.MASK: own_mask} if own_mask else {})
        )
        diagnosis = retry.with_this_machine(conclude(tap.findings), used, ranks)
        if stalls.hung_on:
            diagnosis = of_cause("gpu-unresponsive", f"The job hung on GPU {stalls.hung_on.index}.")
        else:
            diagnosis = with_exit_code(diagnosis, code)
    tail = report.tail_of(tap.tail, len(tap.tail) == TAIL_BYTES)
    run = report.ReportedRun(
        shlex.join(command), code, time.strftime("%Y-%m-%d %H:%M"), diagnosis, tail, remote
    )
    if diagnosis:
        report.remember(run)
    return Watched(run, code, diagnosis, ranks, own_mask)
