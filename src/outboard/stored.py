"""Files that outlive a release: their versions, their migrations and their atomic writes.

This uses only the standard library, because the deploy agent runs it on a bare host.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from outboard.errors import BadSetting

T = TypeVar("T")
Fields = dict[str, Any]


class Unreadable(BadSetting):
    """The file cannot be opened, or is not in its format."""


class Missing(Unreadable):
    """There is no such file."""


class NewerFormat(BadSetting):
    """A later release of outboard wrote the file."""


def migrations_from(version: int, migrations: Sequence[T], path: Path) -> Sequence[T]:
    """Return the steps that bring a file up to date. The first of all leads from version 1 to 2."""
    if version > len(migrations) + 1:
        raise NewerFormat(
            f"{path} has format version {version}, and this outboard reads {len(migrations) + 1}.",
            "Upgrade outboard.",
        )
    return migrations[version - 1 :]


@dataclass(frozen=True)
class Format:
    """A text format whose top level has the key `version`."""

    parse: Callable[[str], Any]
    max_bytes: int
    advice: str = ""  # The next step, for a file that cannot be read.
    migrations: Sequence[Callable[[Fields], Fields]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read(self, path: Path, convert: Callable[[Fields], T]) -> T:
        """`convert` gets the fields in today's version, and raises ValueError for wrong ones."""
        try:
            with path.open("rb") as file:
                data = b"".join(_pieces(file, self.max_bytes + 1))
            if len(data) > self.max_bytes:
                raise ValueError(f"it is over {self.max_bytes >> 10} kB")
            fields = self.parse(data.decode("utf-8-sig"))
            version = fields.get("version") if isinstance(fields, dict) else None
            if not isinstance(version, int) or version < 1:
                raise ValueError("its `version` is missing, or is not a number from 1 up")
            for migrate in migrations_from(version, self.migrations, path):
                fields = migrate(fields)
            return convert(fields | {"version": self.version})
        except (OSError, ValueError, RecursionError) as error:
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            kind = Missing if is_missing else Unreadable
            raise kind(f"{path} cannot be used: {error}.", self.advice) from None


def _pieces(file: IO[bytes], most_bytes: int) -> Iterator[bytes]:
    """One read would ask the system for all that memory at once."""
    while piece := file.read(min(most_bytes, 4 << 20)):
        most_bytes -= len(piece)
        yield piece


def write(path: Path, data: bytes, may_replace: bool = True) -> None:
    """Write a private file that is whole or absent, even after a crash or a power cut.

    Without `may_replace`, raise FileExistsError if there is one already.
    """
    descriptor, draft = tempfile.mkstemp(".draft", ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        (os.replace if may_replace else os.link)(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems cannot.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
