"""Give a run a work folder of its own, with the laptop's files and what earlier runs left.

Runs that follow each other use the same folder, as they would on the laptop. A result that was not
fetched is first set aside for its run. Hold the project's lock for all of this.
"""

import collections
import contextlib
import functools
import glob
import itertools
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outboard.remote.agent.removing import delete_tree
from outboard.remote.agent.runs import results, trees
from outboard.remote.agent.runs.projects import Project, copy
from outboard.remote.agent.runs.receiving import Arrival
from outboard.remote.agent.runs.records import Run, read_list, write_list
from outboard.remote.agent.runs.trees import FOLDER, LINK, PROGRAM, Mark

_STALE_SECONDS = 24 * 3600  # For what arrived, and was never used.
_PAST_NS = 2_000_000_000  # A file's time is at least this old, so that any write changes its mark.


@dataclass
class Prepared:
    """What the user should hear of the files that earlier runs left."""

    number: int
    found: list[str] = field(default_factory=list)
    newer: list[str] = field(default_factory=list)  # Used in place of the laptop's.
    missed: list[str] = field(default_factory=list)  # A run that is still going has changed them.


class Preparation:
    def __init__(self, arrival: Arrival, is_fresh: bool) -> None:
        self._arrival, self._project, self._manifest = arrival, arrival.project, arrival.manifest
        self._states = {number: self._project.read(number) for number in self._project.numbers()}
        self._left: dict[str, Any] = self._project.read("left").get("files", {})
        self._marks_in = functools.cache(
            lambda number: trees.marks_below(self._project.work_folder(number))
        )
        self._run, self._fetched = functools.cache(Run.find), functools.cache(self._fetched_by)
        self._busy = self._settle()
        free = [number for number in self._states if number not in self._busy]
        self.number = max(
            free,
            key=lambda number: self._states[number].get("ended", 0),
            default=next(number for number in itertools.count() if number not in self._states),
        )
        self._top, self._now = self._project.work_folder(self.number), self._marks_in(self.number)
        self._kept = {} if is_fresh else self._choose_left()
        state = self._states.get(self.number, {})
        marks, sent = state.get("marks", {}), state.get("sent", {})
        others = set(state.get("kept", ()))
        self._stale = [
            path
            for path, entry in self._manifest.items()
            if entry[0] != FOLDER
            and path not in self._kept
            and (
                path in others
                or sent.get(path) != entry[3]
                or self._now.get(path) != marks.get(path)
                or self._now[path][0] != entry[0]
            )
        ]

    def lacking(self) -> list[tuple[str, int]]:
        self._project.incoming.mkdir(parents=True, exist_ok=True)
        return self._arrival.gather(self._stale)

    def _fetched_by(self, name: str) -> dict[str, Mark] | None:
        run = self._run(name)
        return results.fetched_of(run) if run else None

    def _is_fetched(self, name: str, path: str, mark: Mark) -> bool:
        """A run that has been removed has nothing left to fetch."""
        fetched = self._fetched(name)
        return fetched is None or fetched.get(path) == mark

    def _settle(self) -> set[int]:
        """Free the folders whose runs have ended, and return the others."""
        owners = {
            n: self._run(state["run"]) for n, state in self._states.items() if state.get("run")
        }
        busy = {number for number, run in owners.items() if run and run.is_active}
        ended = [
            (run.end.get("ended", 0), n, run) for n, run in owners.items() if run and n not in busy
        ]
        for when, number, run in sorted(ended, key=lambda each: each[:2]):
            state, now = self._states[number], self._marks_in(number)
            made = results.changes(state["marks"], now)
            for path in results.small_ones(made):
                if not self._is_fetched(run.name, path, made[path]):
                    self._set_aside(run, path, self._project.work_folder(number), may_move=False)
            write_list(run.folder / "results.json", {"files": made})
            for path in state["marks"].keys() - now.keys():
                self._left.pop(path, None)
            for path, mark in made.items():
                self._left.pop(path, None)  # The newest come last.
                self._left[path] = {"mark": mark, "run": run.name, "sent": state["sent"].get(path)}
            if made or state["marks"].keys() - now.keys():
                self._project.write("left", {"files": self._left})
            state |= {"run": None, "ended": when or time.time()}
            self._project.write(number, state)
        return busy

    def _set_aside(self, run: Run, path: str, top: Path, may_move: bool) -> None:
        target = run.folder / "files" / path
        if trees.mark_of(target) != trees.mark_of(top / path):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            with contextlib.suppress(PermissionError, FileNotFoundError):
                (os.replace if may_move else copy)(top / path, target)

    def _choose_left(self) -> dict[str, Any]:
        """The laptop's own version wins once it has had the run's, or has changed since."""
        kept = {}
        files = {path for path, entry in self._manifest.items() if entry[0] != FOLDER}
        folders = {parent for path in self._manifest for parent in trees.parents_of(path)}
        folders |= self._manifest.keys() - files
        for path, left in reversed(self._left.items()):
            is_fetched = self._is_fetched(left["run"], path, left["mark"])
            if path in files:
                is_kept = not is_fetched and self._manifest[path][3] == left["sent"]
            else:
                is_kept = not (is_fetched and left["sent"]) and path not in folders
            if is_kept and files.isdisjoint(trees.parents_of(path)):
                kept[path] = left
                files.add(path)
                folders.update(trees.parents_of(path))
        return dict(reversed(kept.items()))

    def apply(self, name: str) -> Prepared:
        """Nothing may be lacking. The folder is then this run's."""
        prepared, manifest = Prepared(self.number), self._manifest
        sources = {}
        for path, left in list(self._kept.items()):
            if self._now.get(path) != left["mark"]:
                if found := self._find_left(path, left):
                    sources[path] = found
                elif path not in manifest:
                    del self._kept[path]
                    prepared.missed += [path] if self._busy else []
        wanted = (manifest.keys() - set(self._stale)) | self._kept.keys()
        self._top.mkdir(parents=True, exist_ok=True)
        self._delete([path for path in self._now if path not in wanted or path in sources])
        for path, entry in self._arrival.last.items():
            if entry[0] == FOLDER and path not in manifest:
                self._delete_empty([path, *trees.parents_of(path)])
        uses = collections.Counter(manifest[path][3] for path in self._stale)
        for path in self._stale:
            uses[manifest[path][3]] -= 1
            self._place(path, is_last=not uses[manifest[path][3]])
        for path in (path for path, entry in manifest.items() if entry[0] == FOLDER):
            (self._top / path).mkdir(parents=True, exist_ok=True)
        for path, (source, may_move) in sources.items():
            (os.replace if may_move else copy)(source, self._vacate(path))
            if trees.mark_of(self._top / path) != self._kept[path]["mark"]:
                (self._top / path).unlink()
                prepared.missed.append(path)
        changed = {path: trees.mark_of(self._top / path) for path in (*self._stale, *sources)}
        marks = {path: self._now.get(path) for path in wanted} | changed
        self._record(name, {path: mark for path, mark in marks.items() if mark}, prepared.missed)
        prepared.found = [path for path in self._kept if path not in manifest and marks.get(path)]
        prepared.newer = [path for path in self._kept if path in manifest]
        return prepared

    def _record(self, name: str, marks: dict[str, Mark], missed: list[str]) -> None:
        left = {
            path: each for path, each in self._left.items() if path in self._kept or path in missed
        }
        if left != self._left:
            self._project.write("left", {"files": left})
        if self._manifest != self._arrival.last:
            self._project.write("manifest", {"files": self._manifest})
        sent = {path: entry[3] for path, entry in self._manifest.items() if entry[0] != FOLDER}
        state = {"run": name, "marks": marks, "sent": sent, "kept": list(self._kept)}
        self._project.write(self.number, state)
        for file in self._project.incoming.iterdir():
            with contextlib.suppress(OSError):
                if file.suffix == f".{name}" or time.time() - file.stat().st_ctime > _STALE_SECONDS:
                    file.unlink()

    def _find_left(self, path: str, left: dict[str, Any]) -> tuple[Path, bool] | None:
        """Return where it is, and whether it may be taken from there."""
        places = [(self._project.work_folder(n), n not in self._busy) for n in self._states]
        if run := self._run(left["run"]):
            places.append((run.folder / "files", False))
        found = ((top / path, may_move) for top, may_move in places)
        return next((each for each in found if trees.mark_of(each[0]) == left["mark"]), None)

    def _delete(self, paths: list[str]) -> None:
        if not paths:
            return
        for run in Run.every():
            if results.project_of(run) == self._project:
                made = read_list(run.folder / "results.json").get("files", {})
                for path in made.keys() & paths:
                    mark = made[path]
                    if mark == self._now[path] and not self._is_fetched(run.name, path, mark):
                        self._set_aside(run, path, self._top, may_move=True)
        for path in paths:
            file = self._top / path
            with contextlib.suppress(OSError):
                file.parent.chmod(file.parent.stat().st_mode | 0o700)
            file.unlink(missing_ok=True)
            # Python takes these for current if the size and the second are the same.
            for compiled in file.parent.glob(f"__pycache__/{glob.escape(file.stem)}.*.pyc"):
                compiled.unlink()
        self._delete_empty([parent for path in paths for parent in trees.parents_of(path)])

    def _delete_empty(self, folders: list[str]) -> None:
        for folder in sorted(set(folders), reverse=True):
            for empty in (self._top / folder / "__pycache__", self._top / folder):
                with contextlib.suppress(OSError):
                    empty.rmdir()

    def _vacate(self, path: str) -> Path:
        """What was not wanted has gone, so no link lies on the way. A folder may be in it."""
        target = self._top / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(target):
            delete_tree(target)
        return target

    def _place(self, path: str, is_last: bool) -> None:
        kind, _, changed_ns, digest = self._manifest[path]
        if kind == LINK:
            return self._vacate(path).symlink_to(digest)
        (os.replace if is_last else copy)(
            self._project.incoming / digest, target := self._vacate(path)
        )
        target.chmod(0o755 if kind == PROGRAM else 0o644)
        os.utime(target, ns=(time.time_ns(), min(changed_ns, time.time_ns() - _PAST_NS)))


def forget(run: Run, made: dict[str, Mark]) -> None:
    """Delete a run that has ended, with these results of its, and the project with its last run."""
    project: Project = results.project_of(run)
    others = {each.name: each for each in Run.every() if results.project_of(each) == project}
    del others[run.name]
    for number in project.numbers():
        owner = others.get(project.read(number).get("run") or "")
        for path, mark in () if owner and owner.is_active else made.items():
            if trees.mark_of(file := project.work_folder(number) / path) == mark:
                file.unlink()
    (run.folder / "run.json").unlink()
    delete_tree(run.folder)
    if not others:
        delete_tree(project.folder)
