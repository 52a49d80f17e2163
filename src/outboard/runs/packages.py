"""The packages that a program gets on a host: those of its lock file, or else the laptop's."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import tomllib
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from outboard.errors import CannotRun

LOCK_FILES = ("uv.lock", "pylock.toml", "poetry.lock")
MAX_LOCK_BYTES = 32 << 20
_OURS = ("outboard", "rgpu")  # These travel as source.


@dataclass
class Packages:
    source: str  # For messages.
    versions: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # Those from a repository or an address.
    for_linux: dict[str, str] = field(default_factory=dict)  # What the others need only there.
    local: list[str] = field(default_factory=list)  # Installed from folders that do not travel.
    # The project's own packages: where to import them from, and their metadata and commands.
    roots: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    commands: dict[str, str] = field(default_factory=dict)


def linux(machine: str) -> dict[str, str]:
    """Return what a requirement's marker sees on the host."""
    kind = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "extra": ""}
    return kind | {"platform_machine": machine}


def find(root: Path, folder: str, machine: str) -> Packages:
    """The lock file is the nearest, from the current folder up to the project's root."""
    places = [root / each for each in (Path(folder), *Path(folder).parents)]
    locks = (place / name for place in places for name in LOCK_FILES)
    if lock := next((file for file in locks if file.is_file()), None):
        found = _locked(lock, root, linux(machine))
    else:
        found = Packages("this machine's packages")
    seen = set(_OURS)
    for package in importlib.metadata.distributions(path=_site_folders()):
        fields = package.metadata
        name = canonicalize_name((fields and fields.get("Name")) or "")  # type: ignore[attr-defined]
        if not name or name in seen:
            continue
        seen.add(name)
        origin = _origin_of(package)
        if (place := _folder_of(origin)) and place.is_relative_to(root):
            _add_own(found, package, name, place, root)
        elif not lock:
            _add_installed(found, name, fields["Version"], origin)
            found.for_linux |= _needed_only_there(fields.get_all("Requires-Dist") or [], machine)
    found.for_linux = {name: line for name, line in found.for_linux.items() if name not in seen}
    return found


def _site_folders() -> list[str]:
    """Not the current folder, which `python -m` adds, and which may hold a stray egg-info."""
    return [path for path in sys.path if os.path.abspath(path) != os.getcwd()]


def _origin_of(package: importlib.metadata.Distribution) -> dict[str, Any]:
    """conda's packages name the folder that they were built in."""
    text = package.read_text("direct_url.json")
    if not text or (package.read_text("INSTALLER") or "").strip() == "conda":
        return {}
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}


def _folder_of(origin: dict[str, Any]) -> Path | None:
    address = urllib.parse.urlsplit(origin.get("url", ""))
    is_folder = address.scheme == "file" and "archive_info" not in origin
    return Path(urllib.parse.unquote(address.path)).resolve() if is_folder else None


def _add_installed(found: Packages, name: str, version: str, origin: dict[str, Any]) -> None:
    address = origin.get("url", "file:")
    within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if place := _folder_of(origin):  # An index's package of this name would be a stranger's.
        found.local.append(f"{name} (installed from {place})")
    elif repository := origin.get("vcs_info"):
        found.links[name] = f"{repository['vcs']}+{address}@{repository['commit_id']}{within}"
    elif address.startswith("file:") or name.startswith("torch"):
        _add_version(found, name, version)
    else:
        found.links[name] = address + within


def _add_version(found: Packages, name: str, version: str) -> None:
    try:
        found.versions[name] = str(Version(version))
    except (InvalidVersion, TypeError):
        found.local.append(f"{name} (its version is {version!r})")


def _needed_only_there(lines: list[str], machine: str) -> dict[str, str]:
    needed = {}
    for line in (line for line in lines if "platform" in line and "extra" not in line):
        try:
            each = Requirement(line)
        except InvalidRequirement:
            continue
        if each.marker and each.marker.evaluate(linux(machine)) and not each.marker.evaluate():
            each.marker = None
            needed[str(canonicalize_name(each.name))] = str(each)
    return needed


def _add_own(
    found: Packages, package: importlib.metadata.Distribution, name: str, place: Path, root: Path
) -> None:
    """The project's own package is imported from each run's own copy, so nothing is installed."""
    paths = (file.read_text() for file in package.files or () if file.suffix == ".pth")
    named = (
        Path(line).resolve() for text in paths for line in text.splitlines() if line[:1] == "/"
    )
    _add_roots(found, [each for each in named if each.is_relative_to(root)], place, root)
    folder = f"{name.replace('-', '_')}-{package.version}.dist-info"
    found.metadata[f"{folder}/METADATA"] = f"Name: {name}\nVersion: {package.version}\n"
    found.metadata[f"{folder}/entry_points.txt"] = package.read_text("entry_points.txt") or ""
    for point in package.entry_points.select(group="console_scripts"):
        found.commands[point.name] = point.value


def _add_roots(found: Packages, named: list[Path], place: Path, root: Path) -> None:
    for each in named or [place / "src" if (place / "src").is_dir() else place]:
        if (path := each.relative_to(root).as_posix()) not in found.roots:
            found.roots.append(path)


def script_for(python: str, entry_point: str) -> str:
    source = (
        "import pkgutil, sys; sys.argv = sys.argv[2:]; sys.path.remove(''); "
        f"sys.exit(pkgutil.resolve_name({entry_point.partition('[')[0].strip()!r})())"
    )
    return f'#!/bin/sh\nexec {shlex.join([python, "-c", source])} - "$0" "$@"\n'


def _locked(file: Path, root: Path, host: dict[str, str]) -> Packages:
    found = Packages(file.name)
    try:
        if file.stat().st_size > MAX_LOCK_BYTES:
            raise ValueError(f"it is over {MAX_LOCK_BYTES >> 20} MB")
        text = _exported(file) if file.name == "uv.lock" else file.read_text("utf-8-sig")
        for name, marker, version, link, folder in _rows(tomllib.loads(text)):
            if name in _OURS or (marker and not Marker(marker).evaluate(host)):
                continue
            if folder and (place := (file.parent / folder).resolve()).is_relative_to(root):
                _add_roots(found, [], place, root)
            elif folder:
                found.local.append(f"{name} (locked to {folder})")
            elif link:
                found.links[name] = link
            else:
                _add_version(found, name, version)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, InvalidMarker) as error:
        raise CannotRun(
            f"{file} cannot be used: {error}.",
            "Lock again, or name an environment on the host with --remote-python.",
        ) from None
    return found


def _exported(file: Path) -> str:
    """Only uv knows which of its lock's packages a default install has."""
    from uv import find_uv_bin

    command = [
        find_uv_bin(),
        "export",
        "--frozen",
        "--offline",
        "--no-cache",
        "--format=pylock.toml",
    ]
    done = subprocess.run(
        [*command, f"--python={sys.executable}"],
        cwd=file.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode != 0:
        raise ValueError(" ".join(done.stderr.decode(errors="replace").split())[-500:])
    return done.stdout.decode()


def _rows(lock: dict[str, Any]) -> Iterator[tuple[str, str | None, str, str | None, str | None]]:
    """Yield each package's name, marker, version, address and folder."""
    for row in lock.get("packages", ()):  # PEP 751.
        link = row.get("archive", {}).get("url")
        if vcs := row.get("vcs"):
            within = f"#subdirectory={vcs['subdirectory']}" if "subdirectory" in vcs else ""
            link = f"{vcs['type']}+{vcs['url']}@{vcs['commit-id']}{within}"
        folder = row["directory"]["path"] or "." if "directory" in row else None
        yield canonicalize_name(row["name"]), row.get("marker"), row.get("version"), link, folder
    for row in lock.get("package", ()):  # Poetry's.
        source, marker = row.get("source", {}), row.get("markers")
        link = source["url"] if source.get("type") == "url" else None
        if source.get("type") == "git":
            within = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            link = f"git+{source['url']}@{source['resolved_reference']}{within}"
        folder = source["url"] if source.get("type") in ("directory", "file") else None
        if isinstance(marker, dict):  # By group. A group with no entry needs it everywhere.
            is_everywhere = set(row.get("groups", ())) - marker.keys()
            marker = None if is_everywhere else " or ".join(f"({m})" for m in marker.values())
        if not row.get("optional"):
            yield canonicalize_name(row["name"]), marker, row["version"], link, folder
    if "package" in lock:  # Poetry's lock leaves out the project itself.
        yield "", None, "", None, "."
