"""This very installation of outboard, as it is sent to a host."""

import functools
import hashlib
import importlib.metadata
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import outboard


@dataclass(frozen=True)
class Installation:
    files: dict[str, str]
    digest: str
    torch_version: str
    requirements: dict[str, str]  # Those other than torch, by name.

    @property
    def torch_release(self) -> str:
        return ".".join(self.torch_version.split(".")[:2])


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
    listed = [line for line in importlib.metadata.requires("outboard") or () if ";" not in line]
    requirements = {re.split(r"[^\w-]", line)[0]: line for line in listed}
    del requirements["torch"], requirements["detect-secrets"]  # No report is written there.
    version = importlib.metadata.version("torch")
    return Installation(files, digest_of([files, requirements]), version, requirements)


def satisfies(version: str | None, requirement: str) -> bool:
    """Outboard's own requirements have at most a lowest version."""
    found, lowest = (
        [int(number) for number in re.findall(r"\d+", text)]
        for text in (version or "", requirement.partition(">=")[2])
    )
    return version is not None and found >= lowest
