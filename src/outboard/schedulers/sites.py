"""A site's profile: its scheduler, nodes, queues, set-up and variables."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from outboard import settings, stored
from outboard.errors import BadSetting

FORMAT = stored.Format(tomllib.loads, 64 << 10, "docs/clusters.md lists a site's keys.")
_BUILT_IN = Path(__file__).with_name("profiles")
Positive = Annotated[int, msgspec.Meta(ge=1)]
Name = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*\Z")]


class Queue(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_hours: float | None = None
    max_nodes: Positive | None = None
    max_gpus: Positive | None = None


class Plugin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """NCCL's plugin for the site's fast network. NCCL stops if it is told to use a missing one."""

    library: str
    variables: dict[Name, str] = {}


class Site(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int
    scheduler: Literal["pbs", "slurm"]
    name: str = ""  # The file's name.
    match: dict[Name, str] = {}
    cores_per_node: Positive | None = None
    gpus_per_node: Positive | None = None
    needs_account: bool = False
    queue: str | None = None
    queues: dict[str, Queue] = {}
    modules: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()  # Lines of shell.
    launcher_flags: tuple[str, ...] = ()  # {cores} is the number for each rank.
    master_host: str = "{host}"
    variables: dict[Name, str] = {}
    plugin: Plugin | None = None


def user_folder() -> Path:
    return settings.config_folder() / "sites"


def _files() -> dict[str, Path]:
    """The user's come first, and hide built-in ones of their name."""
    found: dict[str, Path] = {}
    for folder in (user_folder(), _BUILT_IN):
        for path in sorted(folder.glob("[!.]*.toml")):
            found.setdefault(path.stem, path)
    return found


def load(name: str) -> Site:
    files = _files()
    if not name.endswith(".toml") and name.lower() not in files and name not in files:
        raise BadSetting(
            f"There is no site {name[:80]!r}.",
            f"Use one of {', '.join(files)}, or add yours to {user_folder()}.",
        )
    path = Path(name) if name.endswith(".toml") else files.get(name) or files[name.lower()]
    return FORMAT.read(path, lambda fields: msgspec.convert(fields | {"name": path.stem}, Site))


def telling_variables() -> list[str]:
    """Return those by which a site is known."""
    return sorted({name for site in map(load, _files()) for name in site.match})


def text_of(site: Site, given: str | None) -> str:
    """Return the file of a site that was given by this name, or else found."""
    return (Path(given) if given and given.endswith(".toml") else _files()[site.name]).read_text(
        "utf-8-sig"
    )


def find_site(variables: Mapping[str, str]) -> Site | None:
    if name := settings.SITE.read(variables):
        return load(name)
    for site in map(load, _files()):
        if site.match and all(variables.get(name) == value for name, value in site.match.items()):
            return site
    return None


def variables_of(site: Site, variables: Mapping[str, str]) -> tuple[dict[str, str], bool]:
    """Return what the site would set, and whether its network plugin is missing."""
    if not site.plugin:
        return site.variables, False
    folders = filter(None, re.split(os.pathsep, variables.get("LD_LIBRARY_PATH", "")))
    is_there = any(any(Path(folder).glob(f"{site.plugin.library}*")) for folder in folders)
    return site.variables | (site.plugin.variables if is_there else {}), not is_there
