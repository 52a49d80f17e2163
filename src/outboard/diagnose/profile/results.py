"""Gather the ranks' traces into one file and one verdict, and sample the GPUs meanwhile."""

import itertools
import json
import statistics
import threading
from pathlib import Path
from typing import Any

import msgspec

from outboard.diagnose.profile.shares import WARM_UP_STEPS, Shares, bottleneck, split
from outboard.errors import BadSetting
from outboard.explain.causes import CAUSES
from outboard.gpus import survey

MAX_TRACE_BYTES = 512 << 20  # Of one rank.
SAMPLE_SECONDS = 1.0
_IDS_FOR_A_RANK = 1 << 32


class GpuUse(msgspec.Struct, frozen=True):
    index: int
    mean_utilization: float | None
    peak_used_bytes: int | None


class Profile(msgspec.Struct, frozen=True):
    cause: str | None
    slow_rank: int | None
    summary: str
    remedies: tuple[str, ...]
    ranks: list[Shares]
    gpus: list[GpuUse]
    trace: str


class Sampler:
    def __init__(self) -> None:
        self._busy: dict[int, list[int]] = {}
        self._peaks: dict[int, int | None] = {}
        self._is_over = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while (gpus := survey.read().gpus) and not self._is_over.wait(SAMPLE_SECONDS):
            for gpu in gpus:
                self._busy.setdefault(gpu.index, []).extend(
                    [] if gpu.utilization is None else [gpu.utilization]
                )
                used = gpu.total_bytes and gpu.total_bytes - (gpu.free_bytes or 0)
                self._peaks[gpu.index] = used and max(used, self._peaks.get(gpu.index) or 0)

    def finish(self) -> list[GpuUse]:
        self._is_over.set()
        return [
            GpuUse(n, statistics.fmean(self._busy[n]) if self._busy[n] else None, peak)
            for n, peak in dict(self._peaks).items()
        ]


def collect(folder: Path, trace: Path, gpus: list[GpuUse]) -> Profile:
    files = sorted((int(path.name.split("-")[0]), path) for path in folder.glob("*.json"))
    ranks: list[Shares] = []
    draft = folder / "merged"
    with draft.open("w") as merged:  # One rank at a time, as each may be large.
        merged.write('{"traceEvents": [')
        for rank, path in files:
            if path.stat().st_size > MAX_TRACE_BYTES:
                raise BadSetting(
                    f"Rank {rank}'s trace is over {MAX_TRACE_BYTES >> 20} MB.",
                    "Give fewer --steps.",
                )
            events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
            if found := split(events, rank, int(path.name.split("-")[1])):
                merged.write(
                    ("," if ranks else "") + json.dumps(_as_rank(events, rank, len(ranks)))[1:-1]
                )
                ranks.append(found)
        merged.write("]}")
    if not ranks:
        raise BadSetting(
            f"No step was profiled: that takes {WARM_UP_STEPS + 1} steps of a torch.optim "
            "optimizer.",
            "Run it for longer, in a Python that has outboard.",
        )
    trace = _claim(trace)
    draft.replace(trace)
    cause, slow_rank, figures = bottleneck(ranks)
    summary = f"{CAUSES[cause].summary} {figures}" if cause else figures
    return Profile(
        cause, slow_rank, summary, CAUSES[cause].remedies if cause else (), ranks, gpus, str(trace)
    )


def _claim(wanted: Path) -> Path:
    """The program may have written a file of that name meanwhile."""
    path, numbers = wanted, itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")


def _as_rank(events: list[dict[str, Any]], rank: int, number: int) -> list[dict[str, Any]]:
    """Process and flow numbers of different nodes may be the same."""
    processes: dict[Any, int] = {}
    for event in events:
        event["pid"] = processes.setdefault(event.get("pid"), 1000 * (number + 1) + len(processes))
        if isinstance(event.get("id"), int):
            event["id"] += number * _IDS_FOR_A_RANK
        if event.get("name") == "process_name":
            event["args"]["name"] = f"rank {rank}: {event['args'].get('name')}"
    return events
