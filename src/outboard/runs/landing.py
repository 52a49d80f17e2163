"""Put a fetched file in the project. The host's word is never taken for where that is safe.

Nothing is written outside the project, into `.git` or an environment, or through a link. Nothing is
deleted, and a file is replaced only if no work is lost with it.
"""

import os
import re
import secrets
import shutil
import sys
import time
import unicodedata
from pathlib import Path
from typing import Any

from outboard.remote.agent.runs import trees
from outboard.remote.agent.runs.trees import LINK, PROGRAM, Mark
from outboard.runs.project import PARTIAL_PREFIX
from outboard.runs.records import Ledger, RunRecord

MAX_PATH_BYTES = 4096
_UNSEEN = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # A Mac's disk drops these.


def _plain_name(part: str) -> str:
    return _UNSEEN.sub("", unicodedata.normalize("NFKC", part)).casefold().rstrip(". ")


def objection_to(root: Path, path: str) -> str | None:
    """Say why nothing may be written at this path."""
    if not trees.is_plain(path) or len(path) > MAX_PATH_BYTES:
        return "it is outside the project"
    names = [_plain_name(part) for part in path.split("/")]
    if ".git" in names or "git~1" in names:
        return "it is in .git"
    folders = [root / parent for parent in trees.parents_of(path)]
    if any(os.path.islink(folder) for folder in folders):
        return "it lies behind a link"
    own = Path(sys.prefix).resolve()
    if {"pyvenv.cfg", "conda-meta"} & set(names) or any(
        trees.is_environment(folder) or folder == own for folder in folders
    ):
        return "it is in an environment"
    if trees.is_environment(root) and names[0] in ("bin", "lib", "lib64", "include"):
        return "it is in an environment"
    return None


def objection_to_link(root: Path, path: str, target: str) -> str | None:
    """`..` may only lead the way: after a name it could climb out through another link."""
    rest = re.sub(r"^(\.\.?/)*", "", f"{target}/").rstrip("/")
    place = os.path.normpath(os.path.join(os.path.dirname(path), target))
    if target.startswith("/") or (rest and not trees.is_plain(rest)):
        return "it is a link that leads out of the project"
    if place != "." and (objection_to(root, f"{place}/x")) not in (None, "it lies behind a link"):
        return "it is a link that leads out of the project"
    return None


def beside(path: str, run: str, number: int = 0) -> str:
    folder, slash, name = path.rpartition("/")
    stem, ending = os.path.splitext(name)
    return f"{folder}{slash}{stem}.{run}{f'.{number}' if number else ''}{ending}"


def _content_of(place: Path) -> str | None:
    """Return a file's digest or a link's target, and None for anything else."""
    if not (mark := trees.mark_of(place)):
        return None
    return str(mark[3]) if mark[0] == LINK else trees.digest_of(place)


class Landing:
    def __init__(self, record: RunRecord, view: dict[str, Any], ledger: Ledger) -> None:
        self._record, self._view, self._ledger = record, view, ledger
        self._root = Path(record.root)

    def land(self, path: str, mark: Mark, content: str, draft: Path | None) -> str | None:
        """Move the draft into place, or make the link. Return a note if both versions are kept."""
        place, note = self._root / path, None
        place.parent.mkdir(parents=True, exist_ok=True)
        here, row = _content_of(place), self._ledger.files.get(path)
        if here != content and os.path.lexists(place):
            if not self._is_ours(path, here) or self._was_sent_later(row):
                other = self._free_name(path, self._record.name, content)
                note = f"{path} has changed here, so the run's version is {other}."
                path, place = other, self._root / other
            elif row and self._is_rivals(row):
                other = self._free_name(path, row[2], here)
                place.replace(self._root / other)
                note = f"{row[2]} wrote {path} too. Its version is now {other}."
        if _content_of(place) != content:
            self._write(place, mark, draft)
        self._ledger.files[path] = [content, time.time(), self._record.name, self._view["ended"]]
        return note

    def _is_ours(self, path: str, here: str | None) -> bool:
        return here is not None and self._ledger.files.get(path, [None])[0] == here

    def _was_sent_later(self, row: list[Any] | None) -> bool:
        """Then it has an edit that this run never saw."""
        return bool(row and row[2] is None and row[1] > self._record.started)

    def _is_rivals(self, row: list[Any]) -> bool:
        """Whether it came from a run that this one did not follow."""
        is_earlier = row[3] is not None and row[3] <= self._view["started"]
        return row[2] not in (None, self._record.name) and not is_earlier

    def _free_name(self, path: str, run: str, content: str | None) -> str:
        number = 0
        while os.path.lexists(self._root / (other := beside(path, run, number))):
            there = _content_of(self._root / other)
            if there == content or (run == self._record.name and self._is_ours(other, there)):
                break
            number += 1
        return other

    def _write(self, place: Path, mark: Mark, draft: Path | None) -> None:
        near = place.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
        try:
            if draft is None:
                near.symlink_to(mark[3])
            else:
                shutil.move(draft, near)
                mode = (place if trees.mark_of(place) and not place.is_symlink() else near).stat()
                bits = mode.st_mode & 0o666
                near.chmod(bits | ((bits & 0o444) >> 2 if mark[0] == PROGRAM else 0))
                os.utime(near, ns=(time.time_ns(), min(max(mark[2], 0), time.time_ns())))
            near.replace(place)
        finally:
            near.unlink(missing_ok=True)
