"""Which of the laptop's files a run on a host gets. No link is followed unless it is named."""

import collections
import contextlib
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard.errors import CannotRun
from outboard.remote.agent.runs import trees
from outboard.units import size_text

MAX_BYTES, MAX_FILES = 1 << 30, 100_000  # What --include names counts only toward the second.
MAX_IGNORE_BYTES = 1 << 20
PARTIAL_PREFIX = ".outboard-fetching-"
_UTF_16 = (b"\xff\xfe", b"\xfe\xff")
_NAMED_PARTS = 5


@dataclass(frozen=True)
class Project:
    root: Path
    folder: str  # The current one, from the root.
    is_git: bool

    @classmethod
    def here(cls) -> "Project":
        current, home = Path.cwd(), Path.home().resolve()
        if home.is_relative_to(current):
            raise CannotRun(
                f"--on-host sends the current folder, and {current} is or holds your home.",
                "Change to the project's own folder.",
            )
        for root in (current, *current.parents):
            if home.is_relative_to(root):  # A repository of dot-files is no project.
                break
            if os.path.lexists(root / ".git"):
                return cls(root, current.relative_to(root).as_posix(), True)
        return cls(current, ".", False)

    def path_of(self, given: str) -> str | None:
        """Return a path of the user's from the root, or None if it lies outside."""
        for path in (os.path.abspath(given), os.path.realpath(given)):
            if Path(path).is_relative_to(self.root):
                return Path(path).relative_to(self.root).as_posix()
        return None

    def files(self, includes: Sequence[str] = ()) -> dict[str, os.stat_result]:
        """Return each file, link and empty folder that travels."""
        named = dict(item for given in includes for item in self._included(given))
        hidden = {parent for path in named for parent in trees.parents_of(path)}
        listed = _in_git(self.root, "") if self.is_git else _outside_git(self.root, "", [])
        found, top = {}, f"{self.root}/"
        for path in listed:
            if path not in named and path not in hidden and PARTIAL_PREFIX not in path:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    found[path] = os.lstat(top + path)
                if len(found) > MAX_FILES:
                    break
        found = {path: each for path, each in found.items() if trees.kind_of(each.st_mode)}
        if len(found) + len(named) > MAX_FILES:
            self._refuse(dict.fromkeys(found | named, 1), f"over {MAX_FILES:,} files")
        if (total := sum(each.st_size for each in found.values())) > MAX_BYTES:
            sizes = {path: each.st_size for path, each in found.items()}
            self._refuse(
                sizes, f"{size_text(total)}, and the limit is {size_text(MAX_BYTES)}", True
            )
        return found | named

    def _refuse(self, weights: dict[str, int], has: str, are_bytes: bool = False) -> None:
        parts = collections.Counter[str]()
        for path, weight in weights.items():
            parts[path.partition("/")[0]] += weight
        largest = "".join(
            f"\n  {size_text(weight) if are_bytes else f'{weight:,} files'}  {name}"
            for name, weight in parts.most_common(_NAMED_PARTS)
        )
        anyway = " To send one all the same, name it with --include." if are_bytes else ""
        raise CannotRun(
            f"{self.root} is too large to send: it has {has}. Its largest parts:{largest}",
            f"\nName what is not needed in .gitignore, and keep data on the host.{anyway}",
        )

    def _included(self, given: str) -> Iterator[tuple[str, os.stat_result]]:
        path = self.path_of(given)
        if path is None:
            raise CannotRun(
                f"--include {given} is outside the project, {self.root}.",
                "Link to it from inside, and include the link. Or copy it to the host, where an "
                "absolute path means the host's own files.",
            )
        place = self.root / path
        if not place.exists():
            raise CannotRun(
                f"--include {given}: there is no such file or folder.", "Check its path."
            )
        folders = (self.root / each for each in (path, *trees.parents_of(path)) if each != ".")
        if any(each.name in trees.NEVER or trees.is_environment(each) for each in folders):
            raise CannotRun(
                f"--include {given} is in git's folder or an environment.", "Leave it out."
            )
        if not place.is_dir():
            if trees.kind_of((found := place.stat()).st_mode):
                yield path, found
            return
        prefix = "" if path == "." else f"{path}/"
        for below in trees.marks_below(place):
            yield prefix + below, os.lstat(place / below)


def _git(root: Path, *words: str) -> list[str]:
    """A hook's GIT_DIR would lead to another repository."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    variables = {name: value for name, value in os.environ.items() if name not in elsewhere}
    options: Any = {"cwd": root, "env": variables, "stdin": subprocess.DEVNULL}
    try:
        done = subprocess.run(["git", "ls-files", "-z", *words], capture_output=True, **options)
        if done.returncode == 0:
            return os.fsdecode(done.stdout).split("\0")[:-1]
        said = done.stderr.decode(errors="replace").strip()[:500]
    except OSError as error:
        said = f"git does not run: {error.strerror}."
    raise CannotRun(
        f"Only git knows what {root} ignores, and it failed: {said}",
        "\nMake `git status` work there.",
    )


def _in_git(root: Path, prefix: str) -> Iterator[str]:
    plain = {"": True}

    def is_plain(folder: str) -> bool:
        """Whether it is no link and no environment, and neither is a folder above it."""
        if folder not in plain:
            above, _, name = folder.rpartition("/")
            place = root / folder
            is_odd = name in trees.NEVER or place.is_symlink() or trees.is_environment(place)
            plain[folder] = is_plain(above) and not is_odd
            if plain[folder]:
                _read_ignored(place)
        return plain[folder]

    _read_ignored(root)
    with ThreadPoolExecutor() as pool:
        untracked = pool.submit(_git, root, "--others", "--directory")
        wanted = _git(root, "--cached", "--others", "--exclude-standard")
    top = f"{root}/"
    for path in dict.fromkeys(wanted):
        path = path.removesuffix("/")
        if not is_plain(path.rpartition("/")[0]):
            continue
        if not _is_folder(top + path):
            yield prefix + path
        elif os.path.lexists(root / path / ".git"):  # A submodule, or another repository.
            yield from _in_git(root / path, f"{prefix}{path}/")
    # A program may expect to find an empty folder, ignored or not, such as one for checkpoints.
    for path in untracked.result():
        if path.endswith("/") and is_plain(path[:-1]):
            yield from _empty_folders(root / path, prefix + path[:-1])


def _is_folder(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


def _empty_folders(top: Path, name: str) -> list[str]:
    """Return a tree's innermost folders, if it has nothing else."""
    found = []
    for folder, folders, files in os.walk(top):
        if files or any(each in trees.NEVER for each in folders):
            return []
        if not folders:
            found.append(name + folder.removeprefix(str(top)))
    return found


def _read_ignored(folder: Path) -> list[str]:
    file = folder / ".gitignore"
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_IGNORE_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return []
    except OSError as error:
        raise CannotRun(f"{file} cannot be read: {error.strerror}.", "Put that right.") from None
    if data.startswith(_UTF_16) or b"\0" in data or b"\r" in data.replace(b"\r\n", b"").rstrip():
        raise CannotRun(
            f"{file} is in UTF-16, or has old Mac line ends. Git takes no pattern from it, so what "
            "it names would be sent.",
            "Save it as UTF-8, with ordinary line ends.",
        )
    if len(data) > MAX_IGNORE_BYTES:
        raise CannotRun(f"{file} is over {size_text(MAX_IGNORE_BYTES)}.", "Shorten it.")
    return data.decode("utf-8-sig", "surrogateescape").splitlines()


def _fold(text: str) -> str:
    """As git does on a Mac, whose disks ignore letter case."""
    return text.lower() if sys.platform == "darwin" else text


def _outside_git(folder: Path, prefix: str, rules: list[tuple[str, Any]]) -> Iterator[str]:
    """Each rule has the prefix of its .gitignore. The innermost that speaks of a path decides."""
    if lines := _read_ignored(folder):
        import pathspec

        try:
            rules = [(prefix, pathspec.GitIgnoreSpec.from_lines(map(_fold, lines))), *rules]
        except ValueError as error:
            raise CannotRun(
                f"{folder / '.gitignore'} has a mistake: {error}.", "Correct it."
            ) from None
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise CannotRun(
            f"{folder} cannot be read: {error.strerror}.", "Name it in .gitignore."
        ) from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in trees.NEVER:
            continue
        is_folder, path = entry.is_dir(follow_symlinks=False), prefix + entry.name
        shown = f"{path}/" if is_folder else path
        verdicts = (spec.check_file(_fold(shown[len(above) :])).include for above, spec in rules)
        is_ignored = next((verdict for verdict in verdicts if verdict is not None), False)
        if not is_folder:
            yield from () if is_ignored else (path,)
        elif empty := _empty_folders(Path(entry.path), path):
            yield from empty
        elif is_ignored or trees.is_environment(entry.path):
            continue
        elif os.path.lexists(os.path.join(entry.path, ".git")):
            inside = _in_git(Path(entry.path), "")
            yield from (shown + each for each in inside if _is_wanted(shown + each, rules))
        else:
            yield from _outside_git(Path(entry.path), shown, rules)


def _is_wanted(path: str, rules: list[tuple[str, Any]]) -> bool:
    """For a repository inside a plain folder, which both have their say about."""
    is_hidden = any(part.startswith(".") for part in path.split("/"))
    return not (is_hidden or any(spec.match_file(_fold(path[len(up) :])) for up, spec in rules))
