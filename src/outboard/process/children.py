"""Run commands side by side with a time limit, so that a hung driver blocks only a child."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

MAX_OUTPUT_BYTES = 1 << 20  # The end of a child's output is kept.
_MARK = "@outboard@"  # Starts a record. Libraries print around it.
_NOT_FOUND = 127  # As in a shell.
_DEATH_SECONDS = 0.5  # A process that is stuck in the driver does not die, even of SIGKILL.


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    splits_output: bool = False  # Whether stderr goes to `Outcome.errors`, and not to `output`.


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None  # None if its time ran out.
    output: str
    errors: str = ""

    @property
    def records(self) -> list[Any]:
        found = []
        for piece in self.output.split(_MARK)[1:]:
            with contextlib.suppress(ValueError):
                found.append(json.JSONDecoder().raw_decode(piece)[0])
        return found


def script(file: Path, *arguments: object, **variables: str) -> Command:
    """-P keeps the files beside it out of its imports."""
    return Command([sys.executable, "-P", str(file), *map(str, arguments)], variables)


def run(commands: Sequence[Command], seconds: float, together: bool = False) -> list[Outcome]:
    """With `together`, the first child to fail ends the others, which would wait for it."""
    with contextlib.ExitStack() as stack:
        children, streams = [], []
        for command in commands:
            output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            streams.append((output, errors))
            children.append(_start(command, output, errors if command.splits_output else output))
            stack.callback(_end, children[-1])
        deadline = time.monotonic() + seconds
        while None in (codes := [child.poll() for child in children]):
            if time.monotonic() > deadline or (together and any(codes)):
                break
            time.sleep(0.01)
        pairs = zip(codes, streams, strict=True)
        return [Outcome(code, *map(_end_of, files)) for code, files in pairs]


def run_one(words: Sequence[str], seconds: float, splits_output: bool = False) -> Outcome:
    """Run a program that may be missing. It then has the exit code 127, and no output."""
    try:
        return run([Command(words, {}, splits_output)], seconds)[0]
    except OSError as error:
        return Outcome(_NOT_FOUND, "", str(error))


def _start(command: Command, output: IO[bytes], errors: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command.words,
        env={**os.environ, **command.variables},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=errors,
        start_new_session=True,
    )


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is not None:
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(_DEATH_SECONDS)


def _end_of(output: IO[bytes]) -> str:
    start = max(os.fstat(output.fileno()).st_size - MAX_OUTPUT_BYTES, 0)
    return os.pread(output.fileno(), MAX_OUTPUT_BYTES, start).decode(errors="replace")
