"""What a run made or changed, and sending that to the laptop."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any

from outboard.remote.agent.channel import tell
from outboard.remote.agent.runs import trees
from outboard.remote.agent.runs.projects import Project
from outboard.remote.agent.runs.records import Run, read_list, write_list
from outboard.remote.agent.runs.trees import Mark

# A larger file stays on the host until it is asked for. So do the largest, past the total.
MAX_FILE_BYTES, MAX_TOTAL_BYTES = 500 << 20, 2 << 30
BATCH = 20_000  # Files in one message.
_OURS = re.compile(r"\d+(\.json)?|(manifest|left)\.json|incoming|\..*\.draft")


def project_of(run: Run) -> Project:
    return Project(*run.record["project"])


def changes(before: dict[str, Mark], now: dict[str, Mark]) -> dict[str, Mark]:
    return {path: mark for path, mark in now.items() if before.get(path) != mark}


def results_of(run: Run) -> dict[str, Mark]:
    """Until a later run needs its work folder they are read from there, which writes nothing."""
    project, number = project_of(run), run.record["number"]
    with project.locked():
        if settled := read_list(run.folder / "results.json"):
            return dict(settled["files"])
        state = project.read(number)
        if state.get("run") != run.name:
            return {}
        return changes(state["marks"], trees.marks_below(project.work_folder(number)))


def fetched_of(run: Run) -> dict[str, Mark]:
    return dict(read_list(run.folder / "fetched.json").get("files", {}))


def small_ones(results: dict[str, Mark]) -> list[str]:
    small, total = [], 0
    for path, mark in sorted(results.items(), key=lambda item: item[1][1]):
        total += mark[1]
        if mark[1] <= MAX_FILE_BYTES and total <= MAX_TOTAL_BYTES:
            small.append(path)
    return small


def places_of(run: Run) -> list[Path]:
    project = project_of(run)
    numbers = dict.fromkeys((run.record["number"], *project.numbers()))
    return [run.folder / "files", *map(project.work_folder, numbers)]


def locate(places: list[Path], path: str, mark: Mark) -> Path | None:
    return next((top / path for top in places if trees.mark_of(top / path) == mark), None)


def describe(run: Run) -> list[dict[str, Any]]:
    results, fetched, places = results_of(run), fetched_of(run), places_of(run)
    return [
        {
            "path": path,
            "mark": mark,
            "is_fetched": fetched.get(path) == mark,
            "is_there": locate(places, path, mark) is not None,
        }
        for path, mark in sorted(results.items())
    ]


def list_results(name: str) -> None:
    described = describe(Run.named(name))
    for start in range(0, len(described), BATCH):
        tell("results", described[start : start + BATCH])


def strays_of(run: Run) -> list[str]:
    """Return what programs have written just outside the project, as to `../results`."""
    project = project_of(run)
    beside = [path for n in project.numbers() for path in project.work_folder(n).parent.iterdir()]
    above = [path for path in project.folder.glob("*") if not _OURS.fullmatch(path.name)]
    return sorted(
        str(path) for path in (*above, *beside) if path in above or path.name != project.name
    )[:BATCH]


def send_results(name: str, wanted: list[tuple[str, Mark, int]]) -> None:
    """Send each file from its offset, and then its digest: null if it has changed meanwhile."""
    places = places_of(Run.named(name))
    for number, (path, mark, offset) in enumerate(wanted):
        digest, place = hashlib.sha256(), locate(places, path, mark)
        try:
            with (place or Path("/")).open("rb") as file:
                for piece in trees.pieces_of(file, offset):
                    digest.update(piece)
                for piece in trees.pieces_of(file, mark[1] - offset):
                    digest.update(piece)
                    tell("piece", number, trees.pack(piece))
        except (FileNotFoundError, IsADirectoryError, PermissionError):
            place = None
        is_whole = place and trees.mark_of(place) == mark
        tell("whole", [number, digest.hexdigest()[:32] if is_whole else None])


def note_fetched(name: str, marks: dict[str, Mark], is_complete: bool) -> None:
    run = Run.named(name)
    with contextlib.suppress(OSError):  # On a full disk, they only count as not fetched.
        record = {"files": fetched_of(run) | marks, "is_complete": is_complete}
        write_list(run.folder / "fetched.json", record)
