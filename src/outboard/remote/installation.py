"""This very installation of outboard, as it is sent to a host."""

import functools
import hashlib
import importlib.metadata
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

import outboard
from outboard.wire.handshake import release_of


@dataclass(frozen=True)
class Installation:
    files: dict[str, str]
    digest: str
    torch_version: str
    requirements: dict[str, str]  # Those other than torch, by name.

    @property
    def torch_release(self) -> str:
        return release_of(self.torch_version)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def this_installation() -> Installation:
    package = Path(outboard.__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_text("utf-8")
        for path in package.rglob("*.py")
        if not path.name.startswith(".")
    }
    listed = map(Requirement, importlib.metadata.requires("outboard") or ())
    requirements = {each.name: str(each) for each in listed if each.marker is None}
    del requirements["torch"], requirements["detect-secrets"]  # No report is written there.
    version = importlib.metadata.version("torch")
    return Installation(files, digest_of([files, requirements]), version, requirements)


def satisfies(version: str | None, requirement: str) -> bool:
    return version is not None and Requirement(requirement).specifier.contains(version, True)
