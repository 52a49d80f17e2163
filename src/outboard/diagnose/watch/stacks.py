"""Ask a job's Python processes where they are. `startup/sitecustomize.py` is the other half.

Each dumps its own stack at a signal. That needs no right to trace it, and works inside a C call.
"""

import contextlib
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

MAX_PROCESSES = 16
MAX_FRAMES = 8
_MAX_DUMP_BYTES = 256 << 10
_DUMP_SECONDS = 0.5
_LAUNCHER = re.compile(
    r"distributed/elastic/agent/|outboard/process/foreground|torch/multiprocessing/spawn.* in join"
)


def frames_in(dump: str) -> list[str]:
    """Return the main thread's, which comes last. The innermost is first."""
    return dump.strip().rpartition("\n\n")[2].splitlines()[1:]


def shortened(dump: str) -> str:
    frames = frames_in(dump)
    if len(frames) > MAX_FRAMES:
        frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = ["  ..."]
    return "\n".join(frames) or "  It did not answer."


def is_launcher(dump: str) -> bool:
    """torchrun, `mp.spawn` and our own commands only wait for the program."""
    return any(map(_LAUNCHER.search, frames_in(dump)))


def where(processes: Sequence[psutil.Process], folder: Path) -> list[str]:
    """Return one paragraph for each place, so that many ranks in one place show once."""
    asked = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            start = (folder / f"{process.pid}.stack").stat().st_size
            rank = process.environ().get("RANK")
            process.send_signal(signal.SIGURG)  # Whoever has no handler for it ignores it.
            asked[process.pid] = start, f"{process.pid} (rank {rank})" if rank else str(process.pid)
    time.sleep(_DUMP_SECONDS)
    places: dict[str, list[str]] = {}
    for pid, (start, name) in asked.items():
        with (folder / f"{pid}.stack").open("rb") as file:
            file.seek(start)
            dump = file.read(_MAX_DUMP_BYTES).decode(errors="replace")
        if not is_launcher(dump):
            places.setdefault(shortened(dump), []).append(name)
    return [f"Process {', '.join(names)}:\n{at}" for at, names in places.items()][:MAX_PROCESSES]
