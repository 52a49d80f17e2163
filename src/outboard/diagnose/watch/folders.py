"""Where a job's processes leave facts for `watch`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from outboard import settings
from outboard.diagnose.watch.ranks import pause_seconds


@dataclass(frozen=True)
class Folders:
    local: Path
    shared: Path  # For ranks. It is in the home folder, which a cluster's nodes share.
    variables: dict[str, str]
    is_inherited: bool = False


def _inherited() -> Folders | None:
    """Those of a `watch` around this one. A job that was only submitted under one has none."""
    local, ranks = settings.WATCH_FOLDER.read(), settings.WATCH_RANKS.read()
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        watcher = int(Path(local, "watcher").read_text()) if local and ranks else 0
        if watcher in (parent.pid for parent in psutil.Process().parents()):
            return Folders(
                Path(local), Path(ranks.partition(" ")[2]), settings.startup_path(), True
            )
    return None


def _temporary(stack: contextlib.ExitStack, parent: Path | None) -> Path:
    made = tempfile.TemporaryDirectory(prefix="outboard-", dir=parent, ignore_cleanup_errors=True)
    return Path(stack.enter_context(made))


@contextlib.contextmanager
def making(quiet_seconds: float) -> Iterator[Folders]:
    if inherited := _inherited():
        yield inherited
        return
    with contextlib.ExitStack() as stack:
        local = _temporary(stack, None)
        (local / "watcher").write_text(str(os.getpid()))
        try:
            (parent := settings.cache_folder() / "ranks").mkdir(0o700, parents=True, exist_ok=True)
            (shared := _temporary(stack, parent)).joinpath("question").touch()
        except OSError:  # The home is full or read-only. Only this node's ranks can answer.
            (shared := _temporary(stack, None)).joinpath("question").touch()
        variables = {
            settings.WATCH_FOLDER.name: str(local),
            settings.WATCH_RANKS.name: f"{pause_seconds(quiet_seconds)} {shared}",
        }
        yield Folders(local, shared, variables | settings.startup_path())
