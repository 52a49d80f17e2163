"""Take a project's changes from the laptop. What has arrived survives a broken link."""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from outboard.errors import CannotRun
from outboard.remote.agent.installing import make_root
from outboard.remote.agent.runs import trees
from outboard.remote.agent.runs.projects import Project, copy
from outboard.remote.agent.runs.trees import FILE, PROGRAM, Manifest

_ABANDONED_SECONDS = 1


class Arrival:
    """One laptop's manifest, on its way."""

    def __init__(self, project: Project, run: str) -> None:
        self.project, self.run = project, run
        self.last: Manifest = project.read("manifest").get("files", {})
        self.manifest, self.differing = self.last, set[int]()

    def partial(self, digest: str) -> Path:
        return self.project.incoming / f"{digest}.{self.run}"

    def gather(self, paths: Iterable[str]) -> list[tuple[str, int]]:
        """Find these files' contents on the host. Return the rest, with the bytes that are here."""
        elsewhere = {entry[3]: path for path, entry in self.last.items()}  # It may be renamed.
        folders = [self.project.work_folder(number) for number in self.project.numbers()]
        lacking, partials = {}, {file.stem: file for file in self.project.incoming.glob("*.*")}
        for path in paths:
            kind, size, _, digest = self.manifest[path]
            if kind not in (FILE, PROGRAM) or digest in lacking:
                continue
            names = dict.fromkeys((path, elsewhere.get(digest, path)))
            places = (folder / name for folder in folders for name in names)
            if not (self.project.incoming / digest).exists() and not any(
                self._take(place, size, digest) for place in places
            ):
                lacking[digest] = path, self._bytes_of(digest, partials.get(digest))
        needed_bytes = sum(self.manifest[path][1] - had for path, had in lacking.values())
        total_bytes, _, free_bytes = shutil.disk_usage(self.project.incoming)
        if total_bytes and needed_bytes > free_bytes:  # Some network disks report no size.
            sizes = f"{needed_bytes / 1e6:,.0f} MB are needed, and {free_bytes / 1e6:,.0f} free"
            raise OSError(errno.ENOSPC, f"No space left for the project: {sizes}")
        return list(lacking.values())

    def _bytes_of(self, digest: str, partial: Path | None) -> int:
        """Take over what a command that was killed had sent. If it lives, it will send again."""
        with contextlib.suppress(FileNotFoundError):
            is_idle = partial and time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
            if partial and is_idle and not self.partial(digest).exists():
                partial.rename(self.partial(digest))
            return self.partial(digest).stat().st_size
        return 0

    def _take(self, place: Path, size: int, digest: str) -> bool:
        mark = trees.mark_of(place)
        if not mark or mark[0] not in (FILE, PROGRAM) or mark[1] != size:
            return False
        draft = self.project.incoming / secrets.token_hex(8)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            copy(place, draft)  # First, since a run may be writing it.
            return self.accept(draft, digest)
        return False

    def accept(self, draft: Path, digest: str) -> bool:
        if is_right := trees.digest_of(draft) == digest:
            draft.replace(self.project.incoming / digest)
        draft.unlink(missing_ok=True)
        return is_right


current: Arrival


def compare(project: list[str], run: str, digests: list[str]) -> list[int]:
    """Begin. Return the buckets of the laptop's manifest that differ from its last."""
    global current
    make_root()
    current = Arrival(Project(*project), run)
    ours = trees.bucket_digests(current.last)
    current.differing = {number for number, digest in enumerate(ours) if digest != digests[number]}
    return sorted(current.differing)


def offer(entries: Manifest) -> list[tuple[str, int]]:
    """Take those buckets. Return the files to send, each with the offset to start at."""
    if odd := [path for path in entries if not trees.is_plain(path)]:
        raise CannotRun(f"{odd[0][:200]!r} is not a path inside the project.")
    last, differing = current.last, current.differing
    same = {path: entry for path, entry in last.items() if trees.bucket_of(path) not in differing}
    current.manifest = same | entries
    current.project.incoming.mkdir(parents=True, exist_ok=True)
    return current.gather(
        path for path, entry in entries.items() if path not in last or last[path][3] != entry[3]
    )


def put(path: str, offset: int, packed: bytes) -> None:
    """A file that changed on its way is dropped, and asked for again."""
    _, size, _, digest = current.manifest[path]
    piece, partial = trees.unpack(packed), current.partial(digest)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(piece)
    except OSError:
        # A full disk gets its room back, and the pieces that are still coming find no folder.
        shutil.rmtree(current.project.incoming, ignore_errors=True)
        raise
    if offset + len(piece) >= size:
        current.accept(partial, digest)
