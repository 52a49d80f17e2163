"""What is sent to a host as code: this installation of outboard, pip, and `--import`'s files."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import modulefinder
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

import outboard
from outboard.errors import BadSetting
from outboard.remote.login import Login
from outboard.wire.handshake import release_of

MAX_IMPORTED_BYTES = 20 << 20
_LAPTOPS_OWN = ("torch", "detect-secrets", "pathspec", "pip", "uv")  # A server needs the rest.


@dataclass(frozen=True)
class Code:
    files: dict[str, bytes]

    @functools.cached_property
    def digest(self) -> str:
        return digest_of({name: hashlib.sha256(d).hexdigest() for name, d in self.files.items()})

    def put(self, login: Login) -> str:
        """Return its folder on the host. It travels once."""
        if folder := login.ask("find_code", self.digest):
            return str(folder)
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in self.files.items():
                archive.writestr(name, data)
        return str(login.ask("put_code", self.digest, data=packed.getvalue()))


@dataclass(frozen=True)
class Installation:
    code: Code
    torch_version: str
    requirements: dict[str, str]  # Those other than torch, by name.

    @property
    def torch_release(self) -> str:
        return release_of(self.torch_version)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _files_of(package: Path) -> dict[str, bytes]:
    files = {}
    for folder, folders, names in os.walk(package):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            files[path.relative_to(package.parent).as_posix()] = path.read_bytes()
    return files


@functools.cache
def this_installation() -> Installation:
    package, ours = Path(outboard.__file__).parent, importlib.metadata.distribution("outboard")
    listed = (each for each in map(Requirement, ours.requires or ()) if each.marker is None)
    requirements = {each.name: str(each) for each in listed if each.name not in _LAPTOPS_OWN}
    files = _files_of(package) | _files_of(package.with_name("rgpu"))
    fields = ["Metadata-Version: 2.1", "Name: outboard", f"Version: {ours.version}"]
    fields += [f"Requires-Dist: {line}" for line in requirements.values()]
    files[f"outboard-{ours.version}.dist-info/METADATA"] = "\n".join([*fields, ""]).encode()
    return Installation(Code(files), importlib.metadata.version("torch"), requirements)


@functools.cache
def pip_code() -> Code:
    found = importlib.util.find_spec("pip")
    if not (found and found.origin):
        raise BadSetting("This Python has no pip.", "Install outboard again, with what it needs.")
    files = _files_of(Path(found.origin).parent)
    return Code({name: data for name, data in files.items() if not name.endswith(".exe")})


def imported_code(imports: Sequence[str]) -> tuple[Code, list[str]]:
    """Return the local files that `--import` needs, and the modules' names for the server.

    A name that is no local file's is left for the host's own packages.
    """
    files, names = {}, []
    for given in imports:
        path = Path(given)
        if given.endswith(".py") and not path.is_file():
            if not path.is_absolute():
                raise BadSetting(f"--import {given}: there is no such file.", "Check its path.")
            names.append(given)
            continue
        folder, name = (path.parent, path.stem) if given.endswith(".py") else (Path(), given)
        finder = modulefinder.ModuleFinder([str(folder)])
        try:
            finder.import_hook(name)
        except ImportError:
            pass
        except SyntaxError as error:
            raise BadSetting(f"--import {given} failed: {error}.", "Correct it.") from None
        for module in finder.modules.values():
            if file := getattr(module, "__file__", None):
                files[Path(os.path.relpath(file, folder)).as_posix()] = Path(file).read_bytes()
        names.append(name)
    if sum(map(len, files.values())) > MAX_IMPORTED_BYTES:
        raise BadSetting(
            f"The files of --import are over {MAX_IMPORTED_BYTES >> 20} MB.",
            "Install them on the host, and name that environment with --remote-python.",
        )
    return Code(files), names


def satisfies(version: str | None, requirement: str) -> bool:
    return version is not None and Requirement(requirement).specifier.contains(version, True)
