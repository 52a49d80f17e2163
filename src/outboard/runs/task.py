"""The model of a run. Each part is chosen alone, and `starting.py` joins them.

| Part | Says | Kinds |
|---|---|---|
| `Task` | What runs | Any command |
| `Gpus` | Whose GPUs it gets | An SSH host's, this machine's, or a running server's |
| `Place` | Where it runs | `Here`, reaching the GPUs through a server; or `OnHost`, beside them |

A host gives its GPUs by a batch job if that is asked for, or else by a lease where it uses those,
to a server and to a program alike.
"""

import os
import shutil
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from outboard.remote.target import Target

if TYPE_CHECKING:
    from outboard.explain.explanations import Explanation
    from outboard.schedulers.request import Request


@dataclass(frozen=True)
class Task:
    words: list[str]  # As typed: a script or a command, and its arguments.
    variables: dict[str, str] = field(default_factory=dict)

    def command(self, python: str) -> list[str]:
        return [python, "--", *self.words] if self.words[0].endswith(".py") else self.words


@dataclass(frozen=True)
class Batch:
    """The job to ask a host's scheduler for."""

    scheduler: str
    request: "Request"
    site: str | None = None
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gpus:
    source: Target | str | None  # A host, a running server's address, or this machine.
    count: int | None = None
    # For a server that is started.
    device: str | None = None
    devices: int | None = None
    imports: tuple[str, ...] = ()
    batch: Batch | None = None

    def server_options(self) -> list[str]:
        given = {"device": self.device, "devices": self.devices, "gpus": self.count or 1}
        flags = [f"--{name}={value}" for name, value in given.items() if value]
        return flags + [f"--import={module}" for module in self.imports]


@dataclass(frozen=True)
class Here:
    is_for_shim: bool = False  # Whether the server is the shim's, and not the device's.


@dataclass(frozen=True)
class OnHost:
    includes: tuple[str, ...] = ()
    is_detached: bool = False
    is_fresh: bool = False  # Whether to start without what earlier runs left.


Place: TypeAlias = Here | OnHost


@dataclass(frozen=True)
class Ending:
    exit_code: int
    verdict: "Explanation | None" = None
    detached: str | None = None  # The name of a run that goes on.


def label_for(program: list[str]) -> str:
    """Only a file's name is safe to store. Any other word may be a line of shell, or a secret."""
    scripts = (word for word in program[:3] if word.endswith(".py") and os.path.isfile(word))
    return os.path.basename(next(scripts, None) or shutil.which(program[0]) or "")
