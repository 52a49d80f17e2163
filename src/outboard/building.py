"""Compile C++ on the user's machine, once, into their cache: for the device's core and the shim.

A build appears whole or not at all, and deleting it loses nothing. Each library has a checksum
beside it, because loading one that was cut short kills the process.
"""

import hashlib
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import filelock

from outboard import private, settings
from outboard.errors import BuildFailed

_INSTALL_COMPILER = (
    "Install one with `xcode-select --install`"
    if sys.platform == "darwin"
    else "Install one with `sudo apt install g++` (Debian, Ubuntu), `sudo dnf install gcc-c++` "
    "(Fedora, Red Hat) or, without root, `conda install -c conda-forge cxx-compiler`"
)


def read_sources(folder: Path) -> dict[str, bytes]:
    """Return the C and C++ files below a folder, by their paths inside it."""
    paths = sorted(folder.rglob("[!.]*"))
    sources = (path for path in paths if path.suffix in (".c", ".cpp", ".h"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sources}


def single_unit(sources: Mapping[str, bytes]) -> str:
    """Return a source that includes every C++ file. Reading headers is most of a build's time."""
    return "".join(f'#include "{name}"\n' for name in sources if name.endswith(".cpp"))


@dataclass(frozen=True)
class Build:
    kind: str  # The name of its folder in the cache.
    title: str  # For messages.
    needs: str  # For the message when compiling fails.
    identity: str  # All that the libraries depend on beside their sources.
    sources: Mapping[str, bytes]
    # The flags of each library, in order of building. Those that are done are in the folder `lib`.
    libraries: Mapping[str, Sequence[str]]
    links: Mapping[str, str] = field(default_factory=dict)  # Other names for the libraries.

    @cached_property
    def folder(self) -> Path:
        digest = hashlib.sha256(self.identity.encode())
        for name, text in self.sources.items():
            digest.update(name.encode() + text)
        return settings.cache_folder() / self.kind / digest.hexdigest()[:16]

    def is_whole(self) -> bool:
        try:
            return (self.folder / "checksums").read_bytes() == self._checksums(self.folder)
        except OSError:
            return False

    def discard(self) -> None:
        (self.folder / "checksums").unlink(missing_ok=True)

    def ensure(self, announce: Callable[[str], None]) -> Path:
        """Return the folder that has the libraries. `announce` is told if they must be built."""
        if self.is_whole():
            return self.folder
        compiler = self._find_compiler()
        announce(f"Building {self.title}. This happens once.")
        try:
            private.make_folder(self.folder.parent)
            # The system drops this lock with its process, so a killed build blocks nobody.
            with filelock.FileLock(self.folder.with_suffix(".lock")):
                if not self.is_whole():
                    with tempfile.TemporaryDirectory(None, "building-", self.folder.parent) as name:
                        self._compile(compiler, Path(name))
        except OSError as error:
            raise BuildFailed(
                f"Cannot build {self.title} in {self.folder.parent}: {error}.",
                "Free some space there, or set XDG_CACHE_HOME to a folder that you can write.",
            ) from error
        return self.folder

    def _checksums(self, folder: Path) -> bytes:
        sums = (zlib.crc32((folder / name).read_bytes()) for name in self.libraries)
        return b"".join(b"%08x\n" % each for each in sums)

    def _find_compiler(self) -> list[str]:
        chosen = settings.COMPILER.read()
        for choice in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
            if shutil.which(choice[0]):
                return choice
        why = f"CXX names {chosen[0]!r}, which is not there" if chosen else "none is on PATH"
        raise BuildFailed(
            f"Building {self.title} needs a C++ compiler, and {why}.",
            f"{_INSTALL_COMPILER}, or set CXX to yours.",
        )

    def _compile(self, compiler: list[str], scratch: Path) -> None:
        for name, text in self.sources.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(text)
        (made := scratch / "lib").mkdir()
        for name, flags in self.libraries.items():
            self._run([*compiler, "-shared", "-fPIC", *flags, "-o", f"lib/{name}"], scratch)
        for name, target in self.links.items():
            (made / name).symlink_to(target)
        (made / "checksums").write_bytes(self._checksums(made))
        shutil.rmtree(self.folder, ignore_errors=True)
        made.rename(self.folder)

    def _run(self, command: list[str], scratch: Path) -> None:
        done = subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode != 0:
            output = (done.stdout + done.stderr).decode(errors="replace")
            log = self.folder.with_suffix(".log")
            log.write_text(f"{shlex.join(command)}\n{output}", errors="replace")
            lines = [line for line in output.splitlines() if "error" in line] or [output.strip()]
            raise BuildFailed(
                f"{command[0]} could not build {self.title}: {lines[0][:300]}",
                f"\nThe whole output is in {log}. It needs {self.needs}. {_INSTALL_COMPILER}, or "
                "set CXX to yours.",
            )
