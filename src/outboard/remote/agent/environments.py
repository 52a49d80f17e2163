"""Pythons on the host, and the environments that outboard makes for them.

Each folder gets its final mark last, so one that an interruption left behind is made again.
"""

import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from outboard.errors import CannotDeploy
from outboard.remote.agent import pip
from outboard.remote.agent.base import PYTHON_PLACES, ROOT, read_record, write_record
from outboard.remote.agent.channel import tell
from outboard.remote.agent.spawning import logins_path, variables_with

ENVIRONMENTS = ROOT / "environments"
RECORD = "outboard.json"  # In a program's environment: what it has, and what it lacks.
UNUSED_SECONDS = 30 * 24 * 3600
_INSPECT = """
import importlib.metadata, json, sys
own = [path for path in sys.path if path]
sys.path[:] = own + json.loads(sys.argv[1])
def version(name):
    try:
        return importlib.metadata.version(name)
    except ImportError:
        return None
print("\\n" + json.dumps([own, {name: version(name) for name in sys.argv[2:]}]))
"""


def inspect(python: str, names: list[str]) -> dict[str, Any]:
    """Return a Python's own place and version.

    If it can run outboard, also return these packages' versions, and the path to give it.
    """
    undo = "or give --remote-python '' to have an environment made."
    if not (found := shutil.which(os.path.expanduser(python))):
        raise CannotDeploy(f"{python} does not run: the host has none.", f"Name another, {undo}")
    said, own, packages = _output_of(found, "-V"), list[str](), dict.fromkeys(names)
    try:
        version = list(map(int, re.findall(r"Python (\d+)\.(\d+)\.(\d+)", said)[0]))
        if names and version >= [3, 11]:
            said = _output_of(found, "-c", _INSPECT, json.dumps(logins_path()), *names)
            own, packages = json.loads(said.splitlines()[-1])
    except (ValueError, IndexError, TypeError):
        raise CannotDeploy(f"{python} does not run: {said[-500:]}", f"Repair it, {undo}") from None
    # The login's PYTHONPATH may add to an environment, but hides nothing in it.
    paths = [*own, *logins_path()] if logins_path() else []
    python = os.path.abspath(found)
    return {"python": python, "version": version, "packages": packages, "paths": paths}


def _output_of(*command: str) -> str:
    options: Any = {"stdin": subprocess.DEVNULL, "env": variables_with(), "cwd": "/"}
    done = subprocess.run(command, capture_output=True, **options)
    return str((done.stderr + done.stdout).decode(errors="replace").strip())


def find_python(version: str) -> str | None:
    """Return a Python of this major.minor version."""
    if "{}.{}".format(*sys.version_info) == version:
        return sys.executable
    places = (
        place.format(home=glob.escape(str(Path.home())), root=glob.escape(str(ROOT)))
        for place in PYTHON_PLACES
    )
    folders = [os.path.dirname(path) for place in places for path in glob.glob(place)]
    for folder in (*os.get_exec_path(), *folders):
        with contextlib.suppress(CannotDeploy):
            return str(inspect(os.path.join(folder, f"python{version}"), [])["python"])
    return None


def find_environment(name: str) -> dict[str, Any] | None:
    folder = ENVIRONMENTS / name
    if not ((folder / "ready").exists() and (folder / "bin/python").exists()):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / "ready")
    lacking = read_record(folder / RECORD).get("lacking", [])
    # A run that failed at an import leaves this mark, so that what is lacking is tried again.
    is_doubted = bool(lacking) and (folder / "doubted").exists()
    return {"python": str(folder / "bin/python"), "lacking": lacking, "is_doubted": is_doubted}


def doubt_environment(python: str) -> None:
    folder = Path(python).parent.parent
    if folder.parent == ENVIRONMENTS:
        with contextlib.suppress(OSError):
            (folder / "doubted").touch()


def make_environment(
    name: str, python: str, requirement: str, code: str, indexes: dict[str, str]
) -> str:
    """Make one that has only torch."""
    folder = ENVIRONMENTS / name
    if not find_environment(name):
        _make_empty(folder, python)
        with pip.using(str(folder / "bin/python"), code, indexes) as installer:
            installer.install(requirement)
        (folder / "ready").touch()
    return str(folder / "bin/python")


def _make_empty(folder: Path, python: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    command = [python, "-I", "-m", "venv", "--without-pip", str(folder)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 0:
        said = (done.stdout + done.stderr).decode(errors="replace").strip()[-300:]
        raise CannotDeploy(
            f"{python} on the host cannot make an environment: {said}",
            "\nPut that right, or name another Python with --remote-python.",
        )


def add_packages(
    python: str, name: str, requirements: list[str], code: str, indexes: dict[str, str]
) -> str:
    """Install beside the environment, never in it: it may be the user's own."""
    folder, draft = ROOT / "packages" / name, ROOT / "packages" / "draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        with pip.using(python, code, indexes) as installer:
            installer.install("--no-warn-conflicts", "--target", str(draft), *requirements)
        draft.rename(folder)
    return str(folder)


def find_packages(name: str) -> str | None:
    folder = ROOT / "packages" / name
    return str(folder) if folder.exists() else None


def make_program_environment(
    name: str, python: str, base: str | None, wanted: dict[str, Any], code: str, indexes: Any
) -> None:
    """`wanted` has requirements by name: `pins` come alone, and `rooted` bring what they need.

    It starts as a copy of the last one that had the same `base`, so a change of one package
    installs only that.
    """
    folder, pins = ENVIRONMENTS / name, wanted["pins"]
    family = base or os.path.realpath(python)
    if not find_environment(name):
        _delete_unused()
        _make_empty(folder, python)
        seed = _last_of(family) or (ENVIRONMENTS / base if base else None)
        if seed:
            _copy(seed, folder)
    else:
        seed = folder
    had = read_record(seed / RECORD).get("pins", {}) if seed else {}
    with pip.using(str(folder / "bin/python"), code, indexes) as installer:
        changed = {key: line for key, line in pins.items() if had.get(key) != line}
        if unwanted := [key for key in had if had[key] != pins.get(key)]:
            installer.run("uninstall", "--yes", "--quiet", *unwanted)
        lacking = _install_each(installer, changed, ["--no-deps"])
        lacking += _install_each(installer, wanted["rooted"], wanted["torch"])
    has = {key: line for key, line in pins.items() if key not in lacking}
    named = [(pins | wanted["rooted"])[key] for key in lacking]
    write_record(folder / RECORD, {"family": family, "pins": has, "lacking": named})
    (folder / "doubted").unlink(missing_ok=True)
    (folder / "ready").touch()


def _install_each(installer: pip.Pip, lines: dict[str, str], first: list[str]) -> list[str]:
    """Install what can be installed, and return the names of the rest."""
    if not lines and all(word.startswith("-") for word in first):
        return []
    try:
        installer.install("--no-warn-conflicts", *first, *lines.values())
        return []
    except pip.PipFailed as error:
        if not (lines and installer.may_blame_a_package(error)):
            raise
        said = " ".join(error.last_lines).lower().replace("_", "-")
    absent = re.findall(r"no matching distribution found for ([\w.-]+)", said)
    if absent and absent[0] in lines:
        rest = {name: line for name, line in lines.items() if name != absent[0]}
        return [absent[0], *_install_each(installer, rest, first)]
    words = set(re.findall(r"[\w.-]+", said))
    if len(lines) == 1:
        return [*lines, *_install_each(installer, {}, first)]
    names = list(lines)
    suspects = [name for name in names if name in words][:1] or names[: len(names) // 2]
    tell("say", "  Going on with the other packages.")
    parts = (suspects, [name for name in names if name not in suspects])
    return [
        name
        for part in parts
        for name in _install_each(installer, {name: lines[name] for name in part}, first)
    ]


def _last_of(family: str) -> Path | None:
    marks = ENVIRONMENTS.glob("program-*/ready")
    ours = [mark for mark in marks if read_record(mark.with_name(RECORD)).get("family") == family]
    return max(ours, key=os.path.getmtime).parent if ours else None


def _copy(seed: Path, folder: Path) -> None:
    """Packages are shared by hard links, which is safe because pip replaces files whole."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    for part in seed.iterdir():
        if part.is_dir() and not part.is_symlink() and part.name != "bin":
            shutil.copytree(part, folder / part.name, True, None, link, dirs_exist_ok=True)
    for script in (seed / "bin").iterdir():
        if script.is_file() and not os.path.lexists(copy := folder / "bin" / script.name):
            data = script.read_bytes()
            is_script = data.startswith(b"#!")
            copy.write_bytes(data.replace(bytes(seed), bytes(folder)) if is_script else data)
            shutil.copymode(script, copy)


def _delete_unused() -> None:
    named = {read_record(record).get("python") for record in ROOT.glob("runs/*/run.json")}
    for mark in ENVIRONMENTS.glob("program-*/ready"):
        is_old = time.time() - mark.stat().st_mtime > UNUSED_SECONDS
        if is_old and str(mark.parent / "bin/python") not in named:
            mark.unlink()
            shutil.rmtree(mark.parent, ignore_errors=True)
