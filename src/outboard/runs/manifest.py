"""Describe a project's files by their contents. A file is read only when it has changed."""

import contextlib
import hashlib
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard import private, settings, stored
from outboard.errors import BadSetting, CannotRun
from outboard.remote.agent.runs import trees
from outboard.remote.agent.runs.records import LISTS
from outboard.remote.agent.runs.trees import FOLDER, LINK, Manifest
from outboard.runs.project import Project

USES_OUTBOARD = re.compile(
    rb"\b(import|from|-m)\s[^\n]{0,200}?\b(rgpu|outboard)\b|\boutboard launch"
)
_SOURCES = (".py", ".ipynb", ".sh")
_RECENT_NS = 2_000_000_000  # A file may change again within one tick of its disk's clock.


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    uses_outboard: bool  # Whether a source imports it, and so needs what it needs.
    outward_links: list[str]


def key_of(root: Path) -> str:
    return hashlib.sha256(os.fsencode(root)).hexdigest()[:16]


def describe(project: Project, files: dict[str, os.stat_result]) -> Contents:
    cache = settings.cache_folder() / "digests" / f"{key_of(project.root)}.json"
    known: dict[str, Any] = {}
    with contextlib.suppress(BadSetting):
        known = LISTS.read(cache, dict).get("files", {})
    manifest: Manifest = {}
    fresh, outward, uses_outboard, settled_ns = {}, [], False, time.time_ns() - _RECENT_NS
    for path, found in files.items():
        kind = trees.kind_of(found.st_mode)
        if kind == FOLDER:
            manifest[path] = [kind, 0, 0, ""]
        elif kind == LINK:
            target, is_inside = _target_of(project, path)
            manifest[path] = [kind, 0, 0, target]
            outward += [] if is_inside else [path]
        else:
            version = [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
            row = known.get(path)
            if not row or row[:4] != version:
                row = [*version, *_read(project.root / path, found.st_size)]
            if found.st_ctime_ns < settled_ns:
                fresh[path] = row
            manifest[path] = [kind, found.st_size, found.st_mtime_ns, row[4]]
            uses_outboard |= row[5]
    if fresh != known:
        with contextlib.suppress(OSError):
            private.make_folder(cache.parent)
            stored.write(cache, json.dumps({"version": LISTS.version, "files": fresh}).encode())
    return Contents(manifest, uses_outboard, outward)


def _target_of(project: Project, path: str) -> tuple[str, bool]:
    """A link into the project must lead into the host's copy."""
    link = project.root / path
    target = os.readlink(link)
    place = Path(os.path.normpath(link.parent / target))
    if not place.is_relative_to(project.root):
        return target, False
    return os.path.relpath(place, link.parent), True


def _read(path: Path, size_bytes: int) -> tuple[str, bool]:
    digest, uses_outboard = hashlib.sha256(), False
    try:
        with path.open("rb") as file:
            for piece in trees.pieces_of(file, size_bytes):
                digest.update(piece)
                uses_outboard |= path.suffix in _SOURCES and bool(USES_OUTBOARD.search(piece))
    except OSError as error:
        raise CannotRun(
            f"{path} cannot be read: {error.strerror}.", "Put that right, or name it in .gitignore."
        ) from None
    return digest.hexdigest()[:32], uses_outboard
