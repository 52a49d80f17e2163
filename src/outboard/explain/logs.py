"""Read logs as people have them: plain or compressed, UTF-8 or UTF-16, one file or a folder."""

import bz2
import gzip
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from outboard.errors import BadSetting

BLOCK_BYTES = 256 << 10
MAX_FILES = 20_000
STDIN = Path("-")
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# What lies beside the logs in a job's folder. A program's text may well quote errors.
_NOT_LOGS = re.compile(
    r"^\.|^events\.out|\.(pt|pth|ckpt|bin|safetensors|distcp|npy|npz|pkl|h5|parquet|arrow|png|jpe?g"
    r"|so|zip|py|pyc|md|sh|c|cc|cpp|cu|h)$"
)


def files_of(paths: Sequence[Path]) -> list[Path]:
    found: list[Path] = []
    for path in paths:
        if path != STDIN and path.is_dir():
            inside = sorted(itertools.islice(_logs_in(path), MAX_FILES + 1), key=_in_rank_order)
            if not inside:
                raise BadSetting(f"There are no logs in {path}.", "Name the log's file.")
            found += inside
        else:
            found.append(path)
        if len(found) > MAX_FILES:
            raise BadSetting(f"That is over {MAX_FILES:,} files.", "Name one job's logs.")
    return found


def _logs_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not _NOT_LOGS.search(name))
        yield from filter(Path.is_file, paths)


def _in_rank_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(path))


def blocks_of(path: Path, warn: Callable[[str], None]) -> Iterator[bytes]:
    """Yield the text as UTF-8."""
    try:
        with open(
            sys.stdin.fileno() if path == STDIN else path, "rb", closefd=path != STDIN
        ) as raw:
            start = raw.peek(8)
            opener = next((o for magic, o in _OPENERS.items() if start.startswith(magic)), None)
            try:
                yield from _as_utf8(opener(raw) if opener else raw)
            except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
                warn(f"{path} is cut short or damaged, so only its start was read: {error}.")
    except OSError as error:
        reason = error.strerror or error
        raise BadSetting(f"Cannot read {path}: {reason}.", "Name a log, a folder or -.") from None


def _as_utf8(file: Any) -> Iterator[bytes]:
    texts, _ = webencodings.iter_decode(iter(lambda: file.read1(BLOCK_BYTES), b""), "utf-8")
    return (text.encode() for text in texts)
