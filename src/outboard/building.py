"""Checksums for the libraries in the cache. Loading one that was cut short kills the process."""

import zlib
from pathlib import Path


def _checksum_file(library: Path) -> Path:
    return library.with_name(f"{library.name}.crc")


def _checksum(library: Path) -> bytes:
    return b"%08x" % zlib.crc32(library.read_bytes())


def seal(library: Path) -> None:
    _checksum_file(library).write_bytes(_checksum(library))


def discard(library: Path) -> None:
    _checksum_file(library).unlink(missing_ok=True)


def is_whole(library: Path) -> bool:
    try:
        return _checksum_file(library).read_bytes() == _checksum(library)
    except OSError:
        return False
