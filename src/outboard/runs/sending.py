"""Send a project's changes to the host."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from outboard.errors import ProtocolError
from outboard.remote.agent.runs import trees
from outboard.remote.agent.runs.trees import FILE, PROGRAM, Manifest
from outboard.remote.login import Login
from outboard.remote.target import Say
from outboard.units import size_text

Lacking: TypeAlias = Sequence[tuple[str, int]]
_WORTH_SAYING_BYTES = 5 << 20
_PROGRESS_SECONDS = 5


class Progress:
    def __init__(self, doing: str, count: int, total_bytes: int, say: Say) -> None:
        self._say, self._total_bytes, self._moved_bytes = say, total_bytes, 0
        self._due = time.monotonic() + _PROGRESS_SECONDS
        if total_bytes >= _WORTH_SAYING_BYTES:
            say(f"{doing} {count:,} file(s), {size_text(total_bytes)}.")

    def add(self, size_bytes: int) -> None:
        self._moved_bytes += size_bytes
        if time.monotonic() > self._due and self._total_bytes >= _WORTH_SAYING_BYTES:
            self._due = time.monotonic() + _PROGRESS_SECONDS
            self._say(f"  {size_text(self._moved_bytes)} of {size_text(self._total_bytes)}")


def offer(login: Login, project: Sequence[str], run: str, manifest: Manifest) -> Lacking:
    """Give the host the manifest, and return the files that it lacks, each with an offset."""
    differing = set(login.ask("compare", project, run, trees.bucket_digests(manifest)))
    entries = {path: each for path, each in manifest.items() if trees.bucket_of(path) in differing}
    return list(login.ask("offer", entries))


def send(login: Login, root: Path, manifest: Manifest, lacking: Lacking, say: Say) -> None:
    """A file that has changed since the manifest is dropped by the host, which then asks again."""
    if not all(path in manifest and manifest[path][0] in (FILE, PROGRAM) for path, _ in lacking):
        raise ProtocolError("The host asked for a file that is not in the project.")
    total_bytes = sum(manifest[path][1] - offset for path, offset in lacking)
    progress = Progress("Sending", len(lacking), total_bytes, say)
    for path, offset in lacking:
        size_bytes = manifest[path][1]
        with contextlib.suppress(FileNotFoundError), (root / path).open("rb") as file:
            file.seek(offset)
            for piece in (
                trees.pieces_of(file, size_bytes - offset) if size_bytes > offset else [b""]
            ):
                login.notify("put", path, offset, data=trees.pack(piece))
                login.check()
                offset += len(piece)
                progress.add(len(piece))
