"""The modules that clients have sent, by their SHA-256, so that each travels once.

PyTorch's come to a hundred megabytes in a run. Deleting any of them loses nothing.
"""

import contextlib
import hashlib
import os
from pathlib import Path

MAX_KEPT_BYTES, MAX_KEPT_FILES = 2 << 30, 2000


class Images:
    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner

    def _path(self, digest: bytes) -> Path:
        return self._folder / f"{self._owner}-{digest.hex()}"

    def find(self, digest: bytes) -> bytes | None:
        path = self._path(digest)
        with contextlib.suppress(OSError):
            image = path.read_bytes()
            if hashlib.sha256(image).digest() == digest:  # It may be half written.
                os.utime(path)
                return image
        return None

    def keep(self, image: bytes) -> None:
        """On a full disk it travels again."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, exist_ok=True)
            self._make_room(len(image))
            self._path(hashlib.sha256(image).digest()).write_bytes(image)

    def _make_room(self, needed_bytes: int) -> None:
        """The ones that were used longest ago go, whoever sent them."""
        files = [(path.stat(), path) for path in self._folder.iterdir()]
        newest_first = sorted(files, key=lambda each: -each[0].st_mtime)
        for count, (stat, path) in enumerate(newest_first, 2):
            needed_bytes += stat.st_size
            if needed_bytes > MAX_KEPT_BYTES or count > MAX_KEPT_FILES:
                path.unlink(missing_ok=True)
