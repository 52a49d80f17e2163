"""Run commands side by side with a time limit. A hung driver then costs a child, and not us."""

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
_DEATH_SECONDS = 0.5  # A process that is stuck in the driver does not die, even of SIGKILL.


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None  # None if its time ran out.
    output: str

    @property
    def records(self) -> list[Any]:
        found = []
        for piece in self.output.split(_MARK)[1:]:
            with contextlib.suppress(ValueError):
                found.append(json.JSONDecoder().raw_decode(piece)[0])
        return found


def script(file: Path, *arguments: object, **variables: str) -> Job:
    """-P keeps the files beside it out of its imports."""
    return Job([sys.executable, "-P", str(file), *map(str, arguments)], variables)


def run(jobs: Sequence[Job], seconds: float, together: bool = False) -> list[Outcome]:
    """With `together`, the first to fail ends the others, which would wait for it."""
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in jobs]
        children = []
        for job, output in zip(jobs, outputs, strict=True):
            children.append(_start(job, output))
            stack.callback(_end, children[-1])
        deadline = time.monotonic() + seconds
        while None in (codes := [child.poll() for child in children]):
            if time.monotonic() > deadline or (together and any(codes)):
                break
            time.sleep(0.01)
        return list(map(Outcome, codes, map(_end_of, outputs)))


def _start(job: Job, output: IO[bytes]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        job.command,
        env={**os.environ, **job.variables},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.wait(_DEATH_SECONDS)


def _end_of(output: IO[bytes]) -> str:
    start = max(os.fstat(output.fileno()).st_size - MAX_OUTPUT_BYTES, 0)
    return os.pread(output.fileno(), MAX_OUTPUT_BYTES, start).decode(errors="replace")
