"""Parked sessions on a disk. Each has a record, its data, and a lock while a process works on it.

The record is written first, and the data gets its name only once it is whole. So a record alone is
a session that was lost. Deleting the record takes the session, and only one process can do that.

This uses only the standard library, because the deploy agent lists and deletes them too.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from outboard import stored
from outboard.errors import BadSetting
from outboard.process.locks import Lock, is_locked

PARKING_SECONDS = 600  # The longest that a session may take to be written.
_FORMAT = stored.Format(json.loads, 16 << 10)
_NAME = re.compile(r"([0-9a-f]{32})\.(json|session|draft|lock)")
_UNREADABLE_SECONDS = 7 * 24 * 3600  # Such a record may be a later release's.
UNKNOWN = (
    "The server has no such session. It has been restarted with nothing parked, or the session "
    "has been deleted, or was parked for longer than it is kept (RGPU_SESSION_KEEP)."
)


@dataclass(frozen=True)
class Record:
    process: int  # The one that it had. `outboard deploy --status` shows it as the id.
    program: str
    origin: str
    reason: str  # Why it was parked.
    keep_seconds: float
    # A server needs the same four to restore it, or more GPUs.
    code: str
    torch: str
    device_type: str
    gpus: int
    model: str  # Of its first GPU.
    problem: str = ""  # Why it could not be parked.


class Entry:
    """The place of one session, which may be empty."""

    def __init__(self, folder: Path, key: str) -> None:
        self.key = key
        self.data, self.draft, self._record = (
            folder / f"{key}.{kind}" for kind in ("session", "draft", "json")
        )
        self.lock = Lock(folder / f"{key}.lock")

    @property
    def is_busy(self) -> bool:
        return is_locked(self.lock.path)

    def exists(self) -> bool:
        return self._record.exists()

    def read(self) -> Record | None:
        """Return None for a record that is missing or damaged."""
        with contextlib.suppress(BadSetting, KeyError):
            fields = _FORMAT.read(self._record, dict)
            values = {each.name: fields[each.name] for each in dataclasses.fields(Record)}
            if isinstance(values["keep_seconds"], int | float) and type(values["gpus"]) is int:
                return Record(**values)
        return None

    def write(self, record: Record) -> None:
        fields = dataclasses.asdict(record) | {"version": _FORMAT.version}
        stored.write(self._record, json.dumps(fields).encode())

    def parked_at(self) -> float:
        for path in (self.data, self._record):
            with contextlib.suppress(OSError):
                return path.stat().st_mtime
        return 0

    def expires_at(self) -> float:
        record = self.read()
        return self.parked_at() + (record.keep_seconds if record else _UNREADABLE_SECONDS)

    def size_bytes(self) -> int:
        for path in (self.draft, self.data):
            with contextlib.suppress(OSError):
                return path.stat().st_size
        return 0

    def why_lost(self) -> str:
        """For one that exists and is not busy. Return nothing if it can be restored."""
        if (record := self.read()) is None:
            return "It was parked, and its record on the host's disk is damaged."
        if not self.data.exists():
            problem = record.problem or (
                "its process was killed before it was all written, as when there is too little time"
            )
            return f"The session has ended: {record.reason}, and it could not be parked: {problem}."
        if time.time() >= self.expires_at():
            return (
                f"It was parked because {record.reason}, and has expired after "
                f"{record.keep_seconds:g} s (RGPU_SESSION_KEEP)."
            )
        return ""

    def take(self) -> None:
        """Raise FileNotFoundError if another process was first."""
        self._record.unlink()
        stored.sync_folder(self._record.parent)

    def delete(self) -> None:
        for path in (self._record, self.data, self.draft):
            with contextlib.suppress(OSError):
                path.unlink()

    def unlock(self) -> None:
        if self.lock.descriptor is not None:
            with contextlib.suppress(OSError):
                self.lock.path.unlink()
            self.lock.release()


def key_of(token: str, session: str) -> str:
    """Whoever lacks either cannot name the session."""
    return hashlib.sha256(f"{token} {session}".encode(errors="replace")).hexdigest()[:32]


def entries(folder: Path) -> list[Entry]:
    with contextlib.suppress(OSError):
        names = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        return [Entry(folder, key) for key in sorted({name[1] for name in names})]
    return []


def sweep(folder: Path) -> list[Entry]:
    """Delete what has expired, and what a killed process left. Return the rest."""
    for entry in entries(folder):
        is_over = not entry.exists() or time.time() >= entry.expires_at()
        if is_over or entry.draft.exists() or entry.lock.path.exists():
            with contextlib.suppress(OSError):
                if entry.lock.take():
                    entry.draft.unlink(missing_ok=True)
                    if not entry.exists() or time.time() >= entry.expires_at():
                        entry.delete()
            entry.unlock()
    return [entry for entry in entries(folder) if entry.exists()]
