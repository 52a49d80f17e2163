"""Let a rank on any node tell `outboard watch` where it is. It may run in any Python.

A small process beside the rank looks for questions in a folder that the nodes share. It gets the
rank's stack by a signal, which works even while the rank holds the GIL. A thread of the rank adds
the collective that it waits in, from PyTorch's flight recorder.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import select
import signal
import sys
import threading
import time

_RANKS = (  # The innermost launcher's is first.
    *("RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID"),
    *("JSM_NAMESPACE_RANK", "FLUX_TASK_RANK", "PALS_RANKID", "SLURM_PROCID"),
)
_SEEN = "OUTBOARD_WATCHED_RANK"  # By this, a rank's own children know that they are.
_ANSWER_SECONDS = 1.0
_MAX_DUMP_BYTES = 256 << 10


def offer(folder: str, pause_seconds: float, dumps: int | None) -> None:
    """`dumps` is the file to which the stack goes already, on the watcher's own node."""
    variables = os.environ
    names = _RANKS if variables.get("SLURM_STEP_NUM_TASKS") else _RANKS[:-1]
    rank = next((variables[name] for name in names if variables.get(name, "").isdecimal()), None)
    if rank is None or not os.path.isdir(folder):
        return
    about: dict[str, object] = {"rank": int(rank), "pid": os.getpid()}
    about["host"] = variables.get("SLURMD_NODENAME") or os.uname()[1]
    about["is_child"], variables[_SEEN] = variables.get(_SEEN) == rank, rank
    if dumps is None:
        import tempfile

        dumps, path = tempfile.mkstemp()
        os.unlink(path)
        faulthandler.register(signal.SIGURG, dumps)
    (asked, ask), (told, tell) = os.pipe(), os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(ask)
        os.close(told)
        threading.Thread(target=_tell_collectives, args=(asked, tell), daemon=True).start()
        return
    try:
        if not os.fork():  # Not the rank's own child, for which its `os.wait()` would wait.
            _detach({ask, told, dumps})
            _answer_questions(folder, pause_seconds, about, ask, told, dumps)
    finally:
        os._exit(0)


def _detach(kept: set[int]) -> None:
    """A launcher waits until all that holds a rank's output has closed it."""
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - kept:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _answer_questions(
    folder: str, pause_seconds: float, about: dict[str, object], ask: int, told: int, dumps: int
) -> None:
    pid, answered = int(str(about["pid"])), ""
    path = os.path.join(folder, f"{os.uname()[1]}-{pid}.json")

    def write(**facts: object) -> None:
        with open(f"{path}.new", "w") as file:
            json.dump({**about, **facts}, file)
        os.replace(f"{path}.new", path)

    def read(seconds: float) -> bytes | None:
        return os.read(told, 1 << 16) if select.select([told], [], [], seconds)[0] else None

    write()
    while read(pause_seconds) != b"" and _is_running(pid):
        with open(os.path.join(folder, "question")) as file:  # Opening it gets past NFS's cache.
            question = file.read(100)
        if question and question != answered:
            answered, start = question, os.fstat(dumps).st_size
            os.kill(pid, signal.SIGURG)
            time.sleep(0.3)
            stack = os.pread(dumps, _MAX_DUMP_BYTES, start).decode(errors="replace")
            os.write(ask, b"?")
            told_last = (read(_ANSWER_SECONDS) or b"{}").splitlines()[-1]
            write(question=question, stack=stack, **json.loads(told_last))
    os.unlink(path) if about["is_child"] else write(has_ended=True)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _tell_collectives(asked: int, tell: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError):
        while os.read(asked, 100):
            facts = {}
            with contextlib.suppress(Exception):
                facts = _collectives()
            os.write(tell, json.dumps(facts).encode() + b"\n")


def _collectives() -> dict[str, object]:
    torch, entries, last = sys.modules["torch"], [], []
    place = {"rank": torch.distributed.get_rank(), "size": torch.distributed.get_world_size()}
    c10d = torch._C._distributed_c10d
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(c10d, name, None):
            trace = json.loads(dump(True, False))
            entries += trace.get("entries", ())
            last += sorted(map(str, trace.get("pg_status", {}).items()))
    waiting = [e for e in entries if not e["retired"] and e["state"] != "completed"]
    first = min(waiting, key=lambda entry: entry["time_created_ns"], default=None)
    return {
        **place,
        "collective": first and first["profiling_name"].rpartition(":")[2].split()[0].strip("_"),
        "progress": str(hash(tuple(last))) if entries else "",
    }
