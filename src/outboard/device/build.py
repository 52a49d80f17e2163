"""Build the native core for the installed torch, once, and load it.

PyTorch's C++ interface changes with every release, so no wheel could hold a built core. The
result is a cache: it appears whole or not at all, and deleting it loses nothing.
"""

import contextlib
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import filelock
import torch

from outboard import building, private, settings
from outboard.errors import BuildFailed

MODULE_NAME = "outboard_core"
SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent
_ON_MAC = sys.platform == "darwin"
_INSTALL_COMPILER = (
    "Install one with `xcode-select --install`"
    if _ON_MAC
    else "Install one with `sudo apt install g++` (Debian, Ubuntu), `sudo dnf install gcc-c++` "
    "(Fedora, Red Hat) or, without root, `conda install -c conda-forge cxx-compiler`"
)


def load_core(announce: Callable[[str], None]) -> ModuleType:
    """Return the core. `announce` hears of a build, which takes a while."""
    library = library_path()
    if building.is_whole(library):
        with contextlib.suppress(ImportError):  # A damaged cache is only a reason to build again.
            return _load(library)
        building.discard(library)
    command = _compile_command()
    announce(f"Building the native core for torch {torch.__version__}. This happens once.")
    try:
        private.make_folder(library.parent)
        # The system drops this lock with its process, so a killed build blocks nobody.
        with filelock.FileLock(library.with_suffix(".lock")):
            if not building.is_whole(library):
                _compile(command, library)
        return _load(library)
    except OSError as error:
        raise BuildFailed(
            f"Cannot build rgpu's native core in {library.parent}: {error}.",
            "Free some space there, or set XDG_CACHE_HOME to a folder that you can write.",
        ) from error
    except ImportError as error:
        raise BuildFailed(
            f"rgpu's native core was built, but does not load: {error}.",
            "Set CXX to the system's own C++ compiler and try again.",
        ) from error


def library_path() -> Path:
    digest = hashlib.sha256(f"{torch.version.git_version} {_flags()}".encode())
    for source in sorted(SOURCES.rglob("*")):
        if source.suffix in (".h", ".cpp"):
            digest.update(source.name.encode() + source.read_bytes())
    platform = f"{sysconfig.get_config_var('SOABI')}-{sysconfig.get_platform()}"
    name = f"torch-{torch.__version__}-{platform}-{digest.hexdigest()[:16]}.so"
    return settings.cache_folder() / "core" / name


def _flags() -> list[str]:
    # The core is C++17, but torch's headers need C++20 from 2.12 on.
    standard = "c++17" if torch.__version__ < "2.12" else "c++20"
    abi = int(torch.compiled_with_cxx11_abi())
    return [
        *(f"-std={standard}", "-O2", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *("-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-w"),
    ]


def _compile_command() -> list[str]:
    chosen = settings.COMPILER.read()
    choices = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((choice for choice in choices if shutil.which(choice[0])), None)
    if compiler is None:
        raise BuildFailed(
            "rgpu needs a C++ compiler to build its native core, and "
            + (f"CXX names {chosen[0]!r}, which is not there." if chosen else "none is on PATH."),
            f"{_INSTALL_COMPILER}, or set CXX to yours.",
        )
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BuildFailed(
            f"rgpu needs Python's headers to build its native core, and {python_headers} has none.",
            f"Install them with `sudo apt install python{version}-dev` (Debian, Ubuntu) "
            f"or `sudo dnf install python{version}-devel` (Fedora, Red Hat).",
        )
    return [
        *compiler,
        *_flags(),
        *("-iquote", str(SOURCES)),
        *(f"-I{folder}" for folder in (_TORCH / "include", python_headers)),
        f"-I{_TORCH / 'include/torch/csrc/api/include'}",
        "core.cpp",
        # No run path: torch has loaded these by then, and environments can share one build.
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if _ON_MAC else ()),
        *("-o", "core.so"),
    ]


def _compile(command: list[str], library: Path) -> None:
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="building-") as folder:
        # As one unit, because reading torch's headers is most of the work.
        includes = [f'#include "{source}"\n' for source in sorted(SOURCES.rglob("*.cpp"))]
        Path(folder, "core.cpp").write_text("".join(includes))
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode != 0:
            output = (done.stdout + done.stderr).decode(errors="replace")
            log = library.with_suffix(".log")
            log.write_text(f"{shlex.join(command)}\n{output}", errors="replace")
            lines = [line for line in output.splitlines() if "error" in line] or [output.strip()]
            raise BuildFailed(
                f"{command[0]} could not build rgpu's native core for torch {torch.__version__}: "
                f"{lines[0][:300]}",
                f"\nThe whole output is in {log}. The core needs torch 2.11 to 2.16, and a "
                f"compiler that knows C++20. {_INSTALL_COMPILER}, or set CXX to yours.",
            )
        os.replace(Path(folder, "core.so"), library)
        building.seal(library)


def _load(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
