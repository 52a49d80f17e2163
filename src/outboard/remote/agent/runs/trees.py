"""How both sides describe a tree of files, and move one in pieces.

Paths are relative, with `/`. A *manifest* says what the laptop has. A *mark* tells one version of a
file on the host from another, and survives a copy.
"""

import contextlib
import hashlib
import os
import stat
import zlib
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

FILE, PROGRAM, LINK, FOLDER = "file", "program", "link", "folder"
# The kind, the size, the time of change in ns, and a link's target or else a file's digest.
Entry: TypeAlias = list[Any]
Manifest: TypeAlias = dict[str, Entry]
Mark: TypeAlias = list[Any]  # The same, with no digest.

BUCKETS = 256  # A manifest is compared in this many parts, and only those that differ travel.
PIECE_BYTES = 256 << 10
NEVER = (".git", "__pycache__")
_SAMPLE_BYTES = 8 << 10


def bucket_of(path: str) -> int:
    return zlib.crc32(path.encode(errors="surrogateescape")) % BUCKETS


def bucket_digests(manifest: Manifest) -> list[str]:
    lines: list[list[str]] = [[] for _ in range(BUCKETS)]
    for path, entry in sorted(manifest.items()):
        lines[bucket_of(path)].append(ascii((path, *entry)))
    return [hashlib.sha256("".join(some).encode()).hexdigest()[:16] for some in lines]


def is_environment(folder: str | os.PathLike[str]) -> bool:
    return any(os.path.lexists(os.path.join(folder, name)) for name in ("pyvenv.cfg", "conda-meta"))


def is_plain(path: str) -> bool:
    """Whether it can only name something below the folder that it is joined to."""
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def parents_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def kind_of(mode: int) -> str | None:
    if stat.S_ISREG(mode):
        return PROGRAM if mode & stat.S_IXUSR else FILE
    return LINK if stat.S_ISLNK(mode) else FOLDER if stat.S_ISDIR(mode) else None


def mark_of(path: str | os.PathLike[str]) -> Mark | None:
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        if (kind := kind_of(found.st_mode)) == LINK:
            return [LINK, 0, 0, os.readlink(path)]
        if kind in (FILE, PROGRAM):
            return [kind, found.st_size, found.st_mtime_ns, ""]
    return None


def marks_below(top: str | os.PathLike[str]) -> dict[str, Mark]:
    """Follow no link, and leave out git's folders, Python's and environments."""
    marks, unvisited = {}, [("", os.fspath(top))]
    while unvisited:
        prefix, folder = unvisited.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if mark := mark_of(entry.path):
                        marks[prefix + entry.name] = mark
                elif entry.name not in NEVER and not is_environment(entry.path):
                    unvisited.append((f"{prefix}{entry.name}/", entry.path))
    return marks


def pieces_of(file: IO[bytes], size_bytes: int) -> Iterator[bytes]:
    """Read no more than this, though the file may be growing."""
    while size_bytes > 0 and (piece := file.read(min(size_bytes, PIECE_BYTES))):
        size_bytes -= len(piece)
        yield piece


def digest_of(path: str | os.PathLike[str]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()[:32]


def pack(piece: bytes) -> bytes:
    """Weights and images do not shrink, and trying would slow a fast link."""
    sample = piece[:_SAMPLE_BYTES]
    shrinks = len(zlib.compress(sample, 1)) < 0.85 * len(sample)
    return zlib.compress(piece, 3 if shrinks else 0)


def unpack(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, PIECE_BYTES)
