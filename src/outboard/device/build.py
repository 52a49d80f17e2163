"""Build the native core for the installed torch, once, and load it.

PyTorch's C++ interface changes with every release, so no wheel could hold a built core.
"""

import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from outboard import building
from outboard.errors import BuildFailed
from outboard.wire.header import protocol_header

MODULE_NAME, LIBRARY = "outboard_core", "core.so"
_TORCH = Path(torch.__file__).parent
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))


def load_core(announce: Callable[[str], None]) -> ModuleType:
    """Return the core. `announce` is told of a build, which takes a while."""
    build = describe_build()
    if build.is_whole():
        with contextlib.suppress(ImportError):  # A damaged cache is only a reason to build again.
            return _load(build.folder / LIBRARY)
        build.discard()
    _check_python_headers()
    try:
        return _load(build.ensure(announce) / LIBRARY)
    except ImportError as error:
        raise BuildFailed(
            f"rgpu's native core was built, but does not load: {error}.",
            "Set CXX to the system's own C++ compiler and try again.",
        ) from error


def describe_build() -> building.Build:
    sources = building.read_sources(Path(__file__).with_name("csrc"))
    sources["link/protocol.h"] = protocol_header().encode()
    sources["core.cpp"] = building.single_unit(sources).encode()
    # The core is C++17, but torch's headers need C++20 from 2.12 on.
    standard = "17" if torch.__version__ < "2.12" else "20"
    abi = int(torch.compiled_with_cxx11_abi())
    options = [
        *(f"-std=c++{standard}", "-O2", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"),
        *("-fvisibility=hidden", "-pthread", "-w"),
    ]
    headers = (_TORCH / "include", _PYTHON_HEADERS, _TORCH / "include/torch/csrc/api/include")
    flags = [
        *(*options, "-iquote", ".", *(f"-I{folder}" for folder in headers), "core.cpp"),
        # No run path: torch has loaded these by then, and environments can share one build.
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]
    python = f"{sysconfig.get_config_var('SOABI')} {sysconfig.get_platform()}"
    return building.Build(
        kind="core",
        title=f"the native core for torch {torch.__version__}",
        needs=f"torch 2.11 to 2.16, and a compiler that knows C++{standard}",
        identity=f"{torch.__version__} {torch.version.git_version} {python} {options}",
        sources=sources,
        libraries={LIBRARY: flags},
    )


def _check_python_headers() -> None:
    if not (_PYTHON_HEADERS / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BuildFailed(
            f"rgpu needs Python's headers to build its core, and {_PYTHON_HEADERS} has none.",
            f"Install them with `sudo apt install python{version}-dev` (Debian, Ubuntu) "
            f"or `sudo dnf install python{version}-devel` (Fedora, Red Hat).",
        )


def _load(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE_NAME, library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
