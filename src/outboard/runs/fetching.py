"""Bring back what a run made or changed. A file arrives whole or not at all, and is resumed."""

import contextlib
import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from outboard import private, settings
from outboard.errors import CannotRun, ProtocolError
from outboard.remote.agent.runs import results, trees
from outboard.remote.agent.runs.records import ACTIVE
from outboard.remote.agent.runs.trees import FILE, LINK, PROGRAM, Mark
from outboard.remote.installation import digest_of
from outboard.remote.login import Login
from outboard.remote.target import Say
from outboard.runs import landing
from outboard.runs.records import Ledger, RunRecord
from outboard.runs.sending import Progress
from outboard.units import size_text

T = TypeVar("T")

MAX_NAMED = 10


@dataclass(frozen=True)
class Result:
    path: str
    mark: Mark
    is_fetched: bool
    is_there: bool

    @classmethod
    def of(cls, fields: Any) -> "Result":
        match fields:
            case {"path": str(path), "mark": [kind, int(size), int(), str()] as mark} if (
                kind in (FILE, PROGRAM, LINK) and size >= 0
            ):
                return cls(path, mark, bool(fields.get("is_fetched")), bool(fields.get("is_there")))
        raise ProtocolError("The host's list of files is malformed.")


def some_of(lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MAX_NAMED:,} more"] if len(lines) > MAX_NAMED else []
    return "".join(f"\n  {' '.join(line.splitlines())}" for line in (*lines[:MAX_NAMED], *more))


@dataclass
class Fetch:
    """It can begin again after a break, and keeps what has arrived."""

    record: RunRecord
    view: dict[str, Any]
    say: Say
    paths: Sequence[str] = ()  # Only these files and folders, from the root, whatever their size.
    takes_all: bool = False
    fetched: dict[str, Mark] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    large: dict[str, int] = field(default_factory=dict)

    def __call__(self, login: Login) -> None:
        if not self._root.is_dir():
            raise CannotRun(
                f"The project's folder, {self._root}, is gone.", "Make it again to fetch into it."
            )
        batches = login.stream("list_results", self.record.name)
        listed = [Result.of(each) for batch in batches for each in batch.value or ()]
        wanted = self._choose(listed)
        for link in (each for each in wanted if each.mark[0] == LINK):
            self._land([(link, link.mark[3], None)])
        for some in _batches([each for each in wanted if each.mark[0] != LINK]):
            self._download(login, some)
        is_complete = self.view["state"] not in ACTIVE and all(
            each.is_fetched or each.path in self.fetched for each in listed
        )
        for marks in _batches(list(self.fetched.items())) or [[]]:
            login.ask("note_fetched", self.record.name, dict(marks), is_complete)
        if not self.failed:
            shutil.rmtree(drafts_of(self.record.name), ignore_errors=True)

    @property
    def _root(self) -> Path:
        return Path(self.record.root)

    def _choose(self, listed: list[Result]) -> list[Result]:
        small = set(results.small_ones({each.path: each.mark for each in listed}))
        with Ledger.of(self._root) as ledger:
            own = {path for path, row in ledger.files.items() if row[2] == self.record.name}
        wanted, matched = [], set[str]()
        for each in listed:
            path, size_bytes = each.path, each.mark[1]
            named = {".", path, *trees.parents_of(path)}.intersection(self.paths)
            matched |= named
            if (self.paths and not named) or self.fetched.get(path) == each.mark:
                continue
            copies = own & {path, landing.beside(path, self.record.name)}
            if each.is_fetched and any(os.path.lexists(self._root / name) for name in copies):
                continue
            if objection := self._objection_to(each):
                self.refused[path] = objection
            elif not each.is_there:
                self.refused[path] = "a later run has changed or deleted it"
            elif path in small or named or self.takes_all:
                wanted.append(each)
            elif not each.is_fetched:
                self.large[path] = size_bytes
        self.failed |= dict.fromkeys(set(self.paths) - matched, "the run made nothing of that name")
        return wanted

    def _objection_to(self, result: Result) -> str | None:
        objection = landing.objection_to(self._root, result.path)
        if not objection and result.mark[0] == LINK:
            return landing.objection_to_link(self._root, result.path, result.mark[3])
        return objection

    def _download(self, login: Login, wanted: list[Result]) -> None:
        folder = private.make_folder(drafts_of(self.record.name))
        drafts = [folder / digest_of([each.path, each.mark]) for each in wanted]
        sizes = [draft.stat().st_size if draft.exists() else 0 for draft in drafts]
        total_bytes = sum(each.mark[1] for each in wanted) - sum(sizes)
        progress = Progress("Fetching", len(wanted), total_bytes, self.say)
        asked = [(each.path, each.mark, size) for each, size in zip(wanted, sizes, strict=True)]
        arrived: list[tuple[Result, str, Path | None]] = []
        try:
            for message in login.stream("send_results", self.record.name, asked):
                match message.kind, message.value:
                    case "piece", int(number) if 0 <= number < len(wanted):
                        piece = _unpack(message.data)
                        sizes[number] += len(piece)
                        if sizes[number] > wanted[number].mark[1]:
                            raise ProtocolError("The host sent more of a file than it has.")
                        with drafts[number].open("ab") as file:
                            file.write(piece)
                        progress.add(len(piece))
                    case "whole", [int(number), digest] if 0 <= number < len(wanted):
                        drafts[number].touch()
                        if digest == trees.digest_of(drafts[number]):
                            arrived.append((wanted[number], digest, drafts[number]))
                        else:
                            drafts[number].unlink()
                            self.failed[wanted[number].path] = "it is changing, or cannot be read"
        except OSError as error:
            raise CannotRun(
                f"Cannot fetch into {folder}: {error.strerror}. The files are still on the host.",
                "Free some space, or set XDG_CACHE_HOME.",
            ) from None
        finally:
            self._land(arrived)

    def _land(self, arrived: list[tuple[Result, str, Path | None]]) -> None:
        with Ledger.of(self._root) as ledger:
            lander = landing.Landing(self.record, self.view, ledger)
            for result, content, draft in arrived:
                if objection := self._objection_to(result):  # An earlier one may have been a link.
                    self.refused[result.path] = objection
                    continue
                try:
                    note = lander.land(result.path, result.mark, content, draft)
                except (OSError, ValueError) as error:
                    self.failed[result.path] = getattr(error, "strerror", None) or str(error)
                    continue
                self.fetched[result.path] = result.mark
                self.failed.pop(result.path, None)
                self.notes += [note] if note else []

    def tell(self) -> None:
        name, paths = self.record.name, sorted(self.fetched)
        if paths:
            more = f", and {len(paths) - 3:,} more" if len(paths) > 3 else ""
            self.say(f"Fetched {', '.join(paths[:3])}{more}.")
        if self.notes:
            self.say(f"Both versions are kept:{some_of(self.notes)}")
        if left := self.refused | self.failed:
            lines = [f"{path[:200]}: {why}" for path, why in left.items()]
            self.say(f"Not fetched from {self.view['folder']} on the host:{some_of(lines)}")
        if strays := self.view["strays"]:
            self.say(
                f"These were written outside the project, and stay on the host:{some_of(strays)}"
            )
        if self.large:
            largest = sorted(self.large.items(), key=lambda item: -item[1])
            self.say(
                f"These stay on the host, since the limit is {size_text(results.MAX_FILE_BYTES)} a "
                f"file and {size_text(results.MAX_TOTAL_BYTES)} in all:"
                + some_of([f"{size_text(size)}  {path}" for path, size in largest])
                + f"\nA later run finds them. To get them: outboard runs fetch {name} --all"
            )


def _batches(items: list[T]) -> list[list[T]]:
    return [items[start : start + results.BATCH] for start in range(0, len(items), results.BATCH)]


def drafts_of(name: str) -> Path:
    return settings.cache_folder() / "fetching" / name


def _unpack(packed: bytes) -> bytes:
    with contextlib.suppress(zlib.error):
        return trees.unpack(packed)
    raise ProtocolError("The host sent a damaged piece of a file.")
