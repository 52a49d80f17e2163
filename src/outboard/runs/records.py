"""What the laptop remembers: how to reach each run, and each project's files as they last moved."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard import private, settings, stored
from outboard.errors import BadSetting, CannotRun
from outboard.process.locks import holding
from outboard.remote.agent.runs.records import LISTS, NAME
from outboard.remote.agent.runs.trees import FOLDER, Manifest
from outboard.remote.target import Say, Target
from outboard.runs.manifest import key_of

FORMAT = stored.Format(json.loads, 256 << 10, "Delete it to forget that run.")


def _folder() -> Path:
    return settings.data_folder() / "runs"


def _write(path: Path, fields: dict[str, Any]) -> None:
    try:
        private.make_folder(path.parent)
        stored.write(path, json.dumps(fields).encode())
    except OSError as error:
        raise CannotRun(
            f"Cannot write {path}: {error.strerror}.", "Free some space, or set XDG_DATA_HOME."
        ) from None


@dataclass(frozen=True)
class RunRecord:
    name: str
    root: str  # The project's folder on this machine.
    program: str
    started: float
    login: dict[str, Any]  # The fields of `Target` that reach the host.

    @classmethod
    def new(cls, target: Target, root: Path, program: str) -> "RunRecord":
        stem = re.sub("[^a-z0-9]+", "-", Path(program).stem.lower())[:24].strip("-") or "run"
        login: dict[str, Any] = {
            name: getattr(target, name)
            for name in ("host", "ssh_port", "ssh_options", "timeout_seconds", "remote_python")
        }
        for name in ("identity", "ssh_config"):  # Later commands may be given in any folder.
            path = getattr(target, name)
            is_as_given = not path or path == "none" or path.startswith("~")
            login[name] = path if is_as_given else os.path.abspath(path)
        return cls(f"{stem}-{secrets.token_hex(3)}", str(root), program, time.time(), login)

    @classmethod
    def named(cls, name: str) -> "RunRecord":
        name = name.strip().lower()
        with contextlib.suppress(stored.Missing):
            if NAME.fullmatch(name):
                return FORMAT.read(_folder() / f"{name}.json", cls._of)
        raise CannotRun(
            f"There is no run {name[:80]!r}.", "`outboard runs list` shows their names."
        )

    @classmethod
    def every(cls, say: Say) -> list["RunRecord"]:
        found = []
        for path in _folder().glob("*.json"):
            try:
                found.append(FORMAT.read(path, cls._of))
            except BadSetting as error:
                say(str(error))
        return sorted(found, key=lambda record: record.started)

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> "RunRecord":
        try:
            record = cls(**{each.name: fields[each.name] for each in dataclasses.fields(cls)})
            if record.target and NAME.fullmatch(record.name):
                return record
        except (KeyError, TypeError):
            pass
        raise ValueError("it is not a run's record")

    @property
    def target(self) -> Target:
        fields: dict[str, Any] = self.login | {"ssh_options": tuple(self.login["ssh_options"])}
        return Target(**fields)

    def save(self) -> None:
        _write(_folder() / f"{self.name}.json", {"version": FORMAT.version, **vars(self)})


def forget(name: str) -> None:
    if NAME.fullmatch(name):
        (_folder() / f"{name}.json").unlink(missing_ok=True)


@dataclass
class Ledger:
    """A project's id, and each file as outboard last sent or fetched it.

    A row has the digest, or a link's target; the time here; and for a fetched file its run, and
    when that ended, on the host's clock.
    """

    id: str
    files: dict[str, list[Any]]

    @classmethod
    @contextlib.contextmanager
    def of(cls, root: Path) -> Iterator["Ledger"]:
        """Nothing else sends or fetches this project meanwhile. Changes are saved at the end."""
        path = settings.data_folder() / "projects" / f"{key_of(root)}.json"
        try:
            private.make_folder(path.parent)
        except OSError as error:
            raise CannotRun(
                f"Cannot write {path}: {error.strerror}.", "Set XDG_DATA_HOME."
            ) from None
        with holding(path.with_suffix(".lock")):
            try:
                before = LISTS.read(path, dict)
            except stored.Missing:
                before = {}
            ledger = cls(before.get("id") or secrets.token_hex(8), dict(before.get("files", {})))
            try:
                yield ledger
            finally:
                if (fields := {"version": LISTS.version, **vars(ledger)}) != before:
                    _write(path, fields)

    def note_sent(self, manifest: Manifest, when: float) -> None:
        for path, (kind, _, _, digest) in manifest.items():
            if kind != FOLDER and self.files.get(path, [None])[0] != digest:
                self.files[path] = [digest, when, None, None]
