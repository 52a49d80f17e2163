"""Compile the libraries into the user's cache. No CUDA header is needed."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from outboard import building, private, settings
from outboard.errors import BuildFailed
from outboard.shim import generate
from outboard.shim.calls import LIBRARIES

CORE, HOOK = "liboutboard-shim.so", "liboutboard-audit.so"
_SOURCES = Path(__file__).with_name("csrc")


def _files() -> dict[str, str]:
    files = {path.name: path.read_text() for path in sorted(_SOURCES.glob("[a-z]*"))}
    includes = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cpp"))
    files["all.cpp"] = includes + generate.table_source()
    files |= {"calls.h": generate.calls_header(), "constants.h": generate.constants_header()}
    for library in LIBRARIES:
        files[f"{library.name}.c"] = generate.library_source(library)
        # Without NVIDIA's symbol versions, the loader would warn at every start.
        version = "" if library.name == "cuda" else library.soname
        files[f"{library.name}.map"] = f"{version} {{ global: *; }};"
    return files


def build(say: Callable[[str], None]) -> Path:
    """Return the folder that has the libraries."""
    if sys.platform != "linux":
        raise BuildFailed("The CUDA shim runs only on Linux.", "For PyTorch, leave out --shim.")
    files = _files()
    digest = hashlib.sha256(repr((files, platform.machine())).encode()).hexdigest()[:16]
    folder = settings.cache_folder() / "shim" / digest
    libraries = [folder / name for name in (CORE, HOOK, *(each.soname for each in LIBRARIES))]
    try:
        private.make_folder(folder.parent)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not all(map(building.is_whole, libraries)):
                say("Building the CUDA shim. This happens once.")
                shutil.rmtree(folder, ignore_errors=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    _compile(files, Path(scratch)).rename(folder)
                for library in libraries:
                    building.seal(library)
    except OSError as error:
        raise BuildFailed(
            f"Cannot build the shim in {folder}: {error}.", "Check CXX, or set XDG_CACHE_HOME."
        ) from None
    return folder


def _compile(files: dict[str, str], scratch: Path) -> Path:
    found = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
    compiler = settings.COMPILER.read() or list(found)[:1]
    if not compiler:
        raise BuildFailed(
            "The shim needs a C++ compiler.", "Install one, as with `sudo apt install g++`."
        )
    for name, text in files.items():
        (scratch / name).write_text(text)
    (scratch / "lib").mkdir()
    jobs = {
        CORE: ["-std=c++17", "-O2", "-pthread", "-fvisibility=hidden", "all.cpp", "-ldl"],
        HOOK: ["-x", "c", "audit.c"],
    }
    for each in LIBRARIES:
        linking = [
            f"-Wl,--version-script={each.name}.map,-Bsymbolic,-rpath,$ORIGIN",
            "-Llib",
            "-loutboard-shim",
        ]
        jobs[each.soname] = ["-x", "c", f"{each.name}.c", *linking]
        (scratch / "lib" / f"lib{each.name}.so").symlink_to(each.soname)
    for name, flags in jobs.items():
        command = [
            *compiler,
            "-shared",
            "-fPIC",
            f"-Wl,--as-needed,-z,nodelete,-soname,{name}",
            "-o",
            f"lib/{name}",
            *flags,
        ]
        done = subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, errors="replace"
        )
        if done.returncode != 0:
            raise BuildFailed(
                f"Compiling {name} failed:\n{done.stderr[:3000]}",
                "\nIt needs a C++17 compiler. CXX names another.",
            )
    return scratch / "lib"


def variables_for(folder: Path) -> dict[str, str]:
    """A program's own RPATH beats the library path, so a hook in the loader redirects it too."""
    first = {"LD_LIBRARY_PATH": folder, "LD_AUDIT": folder / HOOK}
    joined = {
        name: os.pathsep.join(filter(None, (str(path), os.environ.get(name))))
        for name, path in first.items()
    }
    return joined | {"OUTBOARD_SHIM": str(folder)}
