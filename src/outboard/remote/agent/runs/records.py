"""A run on the host: a folder of records, whose state follows from them and from its processes.

| File | Holds |
|---|---|
| `run.json` | What runs, where, and its supervisor. The program's variables are never stored. |
| `program.json`, `started` | The program's process; that it has its GPUs |
| `output` | Its output, in frames |
| `end.json`, `stopped` | Its exit code; that it was told to stop |
| `results.json`, `fetched.json` | The marks of what it made or changed; of what the laptop has |
| `files/` | Results that a later run would have overwritten before they were fetched |
"""

import json
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard import stored
from outboard.errors import CannotRun
from outboard.process.table import Process, Processes
from outboard.remote.agent import jobs
from outboard.remote.agent.base import NODE, ROOT, read_record

RUNS = ROOT / "runs"
NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,40}-[0-9a-f]{6}")
FRAME = struct.Struct("<BI")  # 1 for stdout or 2 for stderr, and the size of what follows.
LISTS = stored.Format(json.loads, 1 << 30)  # The format of the records that list files.
QUEUED, RUNNING, ENDED, STOPPED, LOST, ELSEWHERE = (
    *("queued", "running", "ended", "stopped", "lost"),
    "elsewhere",  # Another machine that shares this home has it.
)
ACTIVE = (QUEUED, RUNNING, ELSEWHERE)

_processes = Processes()
_signs: dict[str, tuple[bool, bool]] = {}  # Of each run in a job: that it has ended, and started.


def read_list(path: Path) -> dict[str, Any]:
    """Unlike a server's record, a damaged one cannot be made again, so it is an error."""
    try:
        return LISTS.read(path, dict)
    except stored.Missing:
        return {}


def write_list(path: Path, record: dict[str, Any]) -> None:
    stored.write(path, json.dumps({**record, "version": LISTS.version}).encode())


def living(record: dict[str, Any]) -> Process | None:
    is_same = record.get("birth") and _processes.birth(record["pid"]) == record["birth"]
    return _processes.find(record["pid"]) if is_same else None


@dataclass(frozen=True)
class Run:
    name: str
    record: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> "Run | None":
        record = read_record(RUNS / name / "run.json") if NAME.fullmatch(name) else None
        return cls(name, record) if record else None

    @classmethod
    def named(cls, name: str) -> "Run":
        if run := cls.find(name):
            return run
        raise CannotRun(f"The host no longer has the run {name}.", "It was removed there.")

    @classmethod
    def every(cls) -> list["Run"]:
        found = (cls.find(path.name) for path in RUNS.glob("*"))
        return sorted(filter(None, found), key=lambda run: run.record["started"])

    @property
    def folder(self) -> Path:
        return RUNS / self.name

    @property
    def end(self) -> dict[str, Any]:
        return read_record(self.folder / "end.json")

    @property
    def job(self) -> jobs.Job | None:
        return jobs.Job(self.name) if self.record.get("is_in_job") else None

    @property
    def processes(self) -> list[Process]:
        """Its supervisor and its program, if they live on this host."""
        records = () if self.job else (self.record, read_record(self.folder / "program.json"))
        return list(filter(None, map(living, records)))

    @property
    def state(self) -> str:
        if job := self.job:
            return self._state_in(job)
        lives = bool(self.processes)  # First, since the supervisor writes the end and then exits.
        if self.end:
            return STOPPED if (self.folder / "stopped").exists() else ENDED
        if self.record["node"] != NODE:
            return ELSEWHERE
        if not lives:
            return LOST
        return QUEUED if self.record["is_leased"] and not self.has_started else RUNNING

    def _state_in(self, job: jobs.Job) -> str:
        """A program that has ended may run again, so only the scheduler can tell."""
        os.listdir(self.folder)  # So that NFS forgets which files it thought absent.
        signs = bool(self.end), (self.folder / "program.json").exists()
        if _signs.get(self.name) != signs:
            _signs[self.name] = signs
            job.expect_change()
        if (state := job.state()) != jobs.OVER:
            return QUEUED if state == jobs.QUEUED else RUNNING
        return STOPPED if (self.folder / "stopped").exists() else ENDED if self.end else LOST

    @property
    def has_started(self) -> bool:
        return (self.folder / "started").exists()

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE
