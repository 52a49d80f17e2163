"""Compile the libraries into the user's cache. No CUDA header is needed."""

import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from outboard import building, settings
from outboard.errors import BuildFailed
from outboard.shim import generate
from outboard.shim.calls import LIBRARIES

CORE, HOOK = "liboutboard-shim.so", "liboutboard-audit.so"
_SOURCES = Path(__file__).with_name("csrc")


def _sources() -> dict[str, bytes]:
    written = building.read_sources(_SOURCES)
    generated = {
        "all.cpp": building.single_unit(written) + generate.table_source(),
        "calls.h": generate.calls_header(),
        "constants.h": generate.constants_header(),
    }
    for library in LIBRARIES:
        generated[f"{library.name}.c"] = generate.library_source(library)
        # Without NVIDIA's symbol versions, the loader would warn at every start.
        version = "" if library.name == "cuda" else library.soname
        generated[f"{library.name}.map"] = f"{version} {{ global: *; }};"
    return written | {name: text.encode() for name, text in generated.items()}


def _flags() -> dict[str, list[str]]:
    flags = {
        CORE: ["-std=c++17", "-O2", "-pthread", "-fvisibility=hidden", "all.cpp", "-ldl"],
        HOOK: ["-x", "c", "audit.c"],
    }
    for each in LIBRARIES:
        linking = f"-Wl,--version-script={each.name}.map,-Bsymbolic,-rpath,$ORIGIN"
        flags[each.soname] = ["-x", "c", f"{each.name}.c", linking, "-Llib", "-loutboard-shim"]
    return {
        name: [f"-Wl,--as-needed,-z,nodelete,-soname,{name}", *own] for name, own in flags.items()
    }


def build(say: Callable[[str], None]) -> Path:
    """Return the folder that has the libraries."""
    if sys.platform != "linux":
        raise BuildFailed("The CUDA shim runs only on Linux.", "For PyTorch, leave out --shim.")
    flags = _flags()
    return building.Build(
        kind="shim",
        title="the CUDA shim",
        needs="a compiler that knows C++17",
        identity=f"{platform.machine()} {flags}",
        sources=_sources(),
        libraries=flags,
        links={f"lib{each.name}.so": each.soname for each in LIBRARIES},
    ).ensure(say)


def variables_for(folder: Path) -> dict[str, str]:
    """A program's own RPATH beats the library path, so a hook in the loader redirects it too."""
    settings.BLOCKING.read()  # The shim would take a mistake in it for "off".
    first = {"LD_LIBRARY_PATH": folder, "LD_AUDIT": folder / HOOK}
    joined = {
        name: os.pathsep.join(filter(None, (str(path), os.environ.get(name))))
        for name, path in first.items()
    }
    return joined | settings.startup_path() | {settings.SHIM_FOLDER.name: str(folder)}
