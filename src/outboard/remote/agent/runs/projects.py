"""A laptop's project on the host. It has one work folder for each run that is going at once.

| In `projects/ID` | Holds |
|---|---|
| `manifest.json` | What the laptop last had |
| `incoming/` | Files that have arrived, by digest |
| `N/NAME/`, `N.json` | A work folder; its run, and what it held when that started |
| `left.json` | What ended runs made or changed, for later ones to find |
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard.errors import CannotRun
from outboard.process.locks import holding
from outboard.remote.agent.base import ROOT
from outboard.remote.agent.runs.records import read_list, write_list
from outboard.remote.agent.runs.trees import is_plain


@dataclass(frozen=True)
class Project:
    id: str
    name: str  # The last part of its path on the laptop, which some programs look at.

    def __post_init__(self) -> None:
        if not (re.fullmatch("[0-9a-f]{16}", self.id) and is_plain(self.name)) or "/" in self.name:
            raise CannotRun(f"{self.name[:80]!r} cannot name a project.", "Rename its folder.")

    @property
    def folder(self) -> Path:
        return ROOT / "projects" / self.id

    @property
    def incoming(self) -> Path:
        return self.folder / "incoming"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """It is never held while the laptop is awaited, so a broken link blocks nobody."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with holding(self.folder.with_suffix(".lock")):
            yield

    def numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("[0-9]*") if path.name.isdigit())

    def work_folder(self, number: int) -> Path:
        return self.folder / str(number) / self.name

    def read(self, name: str | int) -> dict[str, Any]:
        return read_list(self.folder / f"{name}.json")

    def write(self, name: str | int, record: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_list(self.folder / f"{name}.json", record)


def copy(source: Path, target: Path) -> None:
    """Copy a file or a link with its mark. A disk that can share the blocks does."""
    if source.is_symlink():
        return target.symlink_to(os.readlink(source))
    try:
        try:
            with source.open("rb") as old, target.open("wb") as new:
                while os.copy_file_range(old.fileno(), new.fileno(), 1 << 30):
                    pass
        except (OSError, AttributeError):  # Not every disk or build of Python has that call.
            shutil.copyfile(source, target)
        shutil.copystat(source, target)
    except OSError:
        target.unlink(missing_ok=True)
        raise
