"""Delete what deploying and its servers made on this host, and nothing else.

Any of the folders may be a link to a larger disk, and hold the user's own files too. So they are
emptied by name, and only an empty one is removed.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from outboard.errors import CannotDeploy
from outboard.remote.agent.base import (
    CACHE,
    LOGS,
    NODE,
    PARKED,
    ROOT,
    TOKEN,
    read_record,
    write_record,
)

_MADE = ROOT / "made.json"
_DIGEST = "[0-9a-f]{16}"
_OURS = {  # Each folder, and the names in it that are ours.
    CACHE / "uploads": rf"deployed-{_DIGEST}(\.room)?|{_DIGEST}",
    PARKED: r"[0-9a-f]{32}\.(json|session|draft|lock(\..+\.claim)?)|\.\w+\.draft",
    CACHE / "compiled": "deployed",
    ROOT / "environments": rf"torch-[\d.]+-\w+-python-[\d.]+(-\w+)?|program-{_DIGEST}",
    ROOT / "packages": f"{_DIGEST}|draft",
    ROOT / "code": rf"{_DIGEST}|draft(-\w+)?",
    ROOT / "runs": r"[a-z0-9-]+-[0-9a-f]{6}",
    ROOT / "jobs": r"[a-z0-9-]+-[0-9a-f]{6}",
    ROOT / "nodes": rf"{_DIGEST}\.json|\.\w+\.draft",
    ROOT / "projects": rf"{_DIGEST}(\.lock(\..+\.claim)?)?",
    ROOT / "pythons": r"cpython-.+|uv\.\d+|\.(lock|temp|cache|gitignore)",
    ROOT / "choices": r".+\.(json|draft)",
    ROOT: r"scratch|made\.json|(made|\.\w+)\.draft|lock(\..+\.claim)?|python",
}
_IN_A_NODES_FOLDER = rf"{_DIGEST}\.(json|draft|out|sessions|users(\..+\.claim)?)|\.\w+\.draft"


def missing_folders() -> set[Path]:
    """Return the folders above ours that a deployment may yet make."""
    wanted = {path for end in (TOKEN.parent, CACHE, ROOT.parent) for path in (end, *end.parents)}
    return {path for path in wanted if not path.exists()}


def note_as_made(paths: set[Path]) -> None:
    if not (_MADE.exists() and paths <= _made()):
        write_record(_MADE, {"paths": sorted(map(str, _made() | paths))})


def _made() -> set[Path]:
    if record := read_record(_MADE):
        return set(map(Path, record.get("paths", ())))
    with contextlib.suppress(OSError):  # With no record, a token is ours if it came after this.
        if TOKEN.stat().st_mtime >= (ROOT / "servers").stat().st_mtime:
            return {TOKEN}
    return set()


def _named(folder: Path, pattern: str) -> list[Path]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return [path for path in paths if re.fullmatch(pattern, path.name)]


def _delete(path: Path) -> None:
    """If the user has moved this, and left a link in its place, both go."""
    if path == ROOT / "python":
        path.unlink()
        return
    real = path.resolve()
    is_theirs = path.is_symlink() and real.is_dir() and path.parent.name == "environments"
    with contextlib.suppress(OSError):
        if real.is_file():
            real.unlink()
        elif not is_theirs or (real / "ready").exists():
            delete_tree(real)
        if path.is_symlink() and (is_theirs or not real.is_dir()):
            path.unlink()


def delete_tree(top: Path) -> None:
    """A program may have left folders that cannot be written."""
    shutil.rmtree(top, ignore_errors=True)
    if top.is_dir() and not top.is_symlink():
        with contextlib.suppress(OSError):
            top.chmod(0o700)
            for entry in top.iterdir():
                delete_tree(entry)
        shutil.rmtree(top, ignore_errors=True)


def unsorted_uploads() -> list[Path]:
    """A cache whose name is only a digest has inputs among its weights."""
    return _named(CACHE / "uploads", _DIGEST)


def delete_unsorted_uploads() -> list[str]:
    """Return those that could not be deleted."""
    for folder in unsorted_uploads():
        _delete(folder)
    return list(map(str, unsorted_uploads()))


def check_removal() -> None:
    for record in ROOT.glob("servers/*/*.json"):
        if record.parent.name != NODE:
            raise CannotDeploy(
                f"{record.parent.name} shares this home folder, and its server uses the same "
                "files. Nothing was stopped or removed.",
                f"Run `outboard deploy --stop` for it first, or delete {record.parent} if that "
                "host is gone.",
            )


def _ours(made: set[Path], nodes: list[Path]) -> Iterator[Path]:
    logs = (Path(f"{log}{ending}") for log in LOGS for ending in ("", ".old"))
    yield from (path for path in (*logs, *made & {TOKEN}) if path.is_file())
    for folder, pattern in (dict.fromkeys(nodes, _IN_A_NODES_FOLDER) | _OURS).items():
        yield from _named(folder, pattern)


def remove() -> list[str]:
    """Return what is left."""
    made, nodes = _made(), list(ROOT.glob("servers/*/"))
    for path in list(_ours(made, nodes)):
        _delete(path)
    left = list(map(str, _ours(made, nodes)))
    folders = {
        *nodes,
        ROOT / "servers",
        *_OURS,
        PARKED.parent,
        CACHE,
        ROOT.parent,
        TOKEN.parent,
        *made,
    }
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
    if str(TOKEN) in left:
        note_as_made(made)
    return left
