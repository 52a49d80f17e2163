"""Run the laptop's copy of pip, so that no Python on the host needs one of its own.

Of the host's settings for pip, only those that say where packages come from are used. Others, such
as `user`, `target` or `constraint`, were meant for another environment.
"""

import ast
import collections
import contextlib
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from outboard.errors import CannotDeploy
from outboard.remote.agent.base import ROOT
from outboard.remote.agent.channel import tell
from outboard.remote.agent.installing import lock
from outboard.remote.agent.spawning import variables_with

MAX_LINE_BYTES = 2000
_PROGRESS_SECONDS = 2
_SCRATCH = ROOT / "scratch"  # /tmp is often too small for torch.
_SOURCES = (
    *("index-url", "extra-index-url", "no-index", "find-links", "trusted-host", "proxy", "cert"),
    *("client-cert", "timeout", "default-timeout", "retries", "keyring-provider", "use-deprecated"),
)
_SECTIONS = ("global", "install", ":env:")  # Each overrides those before it.
_NOISE = re.compile(r"\s*(Requirement already|Using cached|WARNING: Location|Processing |Link )")
_DISK_FAULT = re.compile("No space left|Disk quota|Read-only file")
_NETWORK_FAULT = re.compile(
    "Retrying .*total=0|ConnectionError|ReadTimeout|SSLError|ProxyError|ProtocolError"
    "|Could not fetch URL"
)


class PipFailed(CannotDeploy):
    def __init__(self, last_lines: Sequence[str], fault: str) -> None:
        super().__init__(
            f"pip failed on the host: {' '.join(last_lines)}",
            "\nCheck its network and disk, and try again. --index-url names a mirror, and "
            "--remote-python an environment that already has the packages.",
        )
        self.last_lines, self.fault = last_lines, fault


@dataclass(frozen=True)
class Pip:
    command: list[str]
    variables: dict[str, str]

    def install(self, *arguments: str) -> None:
        self.run("install", "--progress-bar=raw", "--no-warn-script-location", *arguments)

    def may_blame_a_package(self, error: PipFailed) -> bool:
        """One dead index among several is common, and is no reason to give up."""
        if not error.fault or _DISK_FAULT.search(error.fault):
            return not error.fault
        asking = [*self.command, "index", "versions", "pip"]
        options: Any = {"env": self.variables, "stdin": subprocess.DEVNULL, "capture_output": True}
        return subprocess.run(asking, **options).returncode == 0

    def run(self, *arguments: str) -> None:
        last_lines: collections.deque[str] = collections.deque(maxlen=3)
        quiet_until, fault = 0.0, ""
        pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        # The child shares the lock, so no other deployment starts while an orphaned pip writes.
        shared = [] if lock.descriptor is None else [lock.descriptor]
        with subprocess.Popen(
            [*self.command, *arguments],
            env=self.variables,
            cwd=_SCRATCH,
            pass_fds=shared,
            stderr=subprocess.STDOUT,
            **pipes,
        ) as child:
            try:
                assert child.stdout
                while data := child.stdout.readline(MAX_LINE_BYTES):
                    line = data.decode(errors="replace").rstrip()
                    if progress := re.fullmatch(r"Progress (\d+) of (\d+)", line):
                        if time.monotonic() < quiet_until or progress[1] == "0":
                            continue
                        done, total = (int(number) / 1e6 for number in progress.groups())
                        line = f"  {done:,.0f} of {total:,.0f} MB"
                    elif not line or _NOISE.match(line):
                        continue
                    else:
                        last_lines.append(line[:400])
                        if _DISK_FAULT.search(line) or (not fault and _NETWORK_FAULT.search(line)):
                            fault = line[:400]
                    quiet_until = time.monotonic() + _PROGRESS_SECONDS
                    tell("say", f"  {line[:400]}")
            except BaseException:
                child.kill()
                raise
        if child.returncode != 0:
            first = [fault] if fault and fault not in last_lines else []
            raise PipFailed([*first, *last_lines], fault)


@contextlib.contextmanager
def using(python: str, code: str, indexes: dict[str, str]) -> Iterator[Pip]:
    """`code` is the folder that has pip. An index may have a password, so it is no argument."""
    command = [python, "-P", f"{code}/pip/__pip-runner__.py", "--no-input"]
    variables = {k: v for k, v in variables_with().items() if not k.startswith("PIP_")}
    variables |= {"PIP_RETRIES": "2"} | _sources(command)
    if "PIP_INDEX_URL" in indexes:
        variables.pop("PIP_NO_INDEX", None)
    for name, value in indexes.items():
        theirs = variables.get(name, "") if name == "PIP_EXTRA_INDEX_URL" else ""
        variables[name] = f"{theirs} {value}".strip()
    variables |= {
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
        "PIP_NO_CACHE_DIR": "1",
        "TMPDIR": str(_SCRATCH),
    }
    shutil.rmtree(_SCRATCH, ignore_errors=True)
    _SCRATCH.mkdir()
    try:
        yield Pip(command, variables)
    finally:
        shutil.rmtree(_SCRATCH, ignore_errors=True)


def _sources(command: list[str]) -> dict[str, str]:
    variables = variables_with() | {"PIP_QUIET": "0"}
    variables.pop("PIP_PYTHON", None)
    listed = subprocess.run(
        [*command, "config", "list"], stdin=subprocess.DEVNULL, capture_output=True, env=variables
    )
    if listed.returncode != 0:
        said = (listed.stdout + listed.stderr).decode(errors="replace").strip()[-500:]
        raise CannotDeploy(f"pip cannot read its settings on the host: {said}", "\nCorrect them.")
    found = dict(re.findall(r"^(\S+?)=(['\"].*)$", listed.stdout.decode(errors="replace"), re.M))
    return {
        f"PIP_{name.upper().replace('-', '_')}": ast.literal_eval(found[f"{section}.{name}"])
        for section in _SECTIONS
        for name in _SOURCES
        if f"{section}.{name}" in found
    }
