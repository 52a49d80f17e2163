"""A stand-in GPU under a CUDA build of torch: `python tests/stand_in COMMAND [ARGS]`.

PyTorch's real CUDA host code runs: kernel choice, layouts, the allocator, generators, graph capture
and Inductor. Copies work and kernels do nothing, so no value is computed, and a step's time is its
cost to the host. It defines only calls that NVIDIA's headers declare.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import mmap
import re
import subprocess
import tempfile
from pathlib import Path

import filelock
import platformdirs
from elftools.elf.elffile import ELFFile

SOURCES = Path(__file__).parent
PACKAGES = Path(importlib.util.find_spec("torch").origin).parent.parent
# The runtime's wheel lacks the headers under crt/, and Triton's has them.
INCLUDES = [
    PACKAGES / folder / "include"
    for folder in ("nvidia/cu13", "nvidia/cudnn", "triton/backends/nvidia")
]
HEADERS = (
    *("cuda.h", "cuda_runtime_api.h", "nvrtc.h", "cublas_api.h", "cublasLt.h", "cufft.h"),
    *("cufftXt.h", "cusolverDn.h", "cusparse.h", "cudnn_graph.h", "cudnn_ops.h", "cudnn_adv.h"),
    *("cudnn_cnn.h", "crt/host_runtime.h", "crt/device_functions.h"),
)
_COMPILER = "libnvrtc.so.13"
_DECLARATION = re.compile(r"API\s+((?:__cuda|nvrtc|cu)\w+)\s*\(([^;{}]*)\)\s*;|(nvrtc\w+)\(")
_SIZE_QUERY = re.compile(r"(?i)buffersize|spacesize|makeplan")
_SIZE_RESULT = re.compile(r"(?i)(size_t|int)\s*\*\s*\w*(lwork|size|bytes)")


class Panel(ctypes.Structure):
    """What the stand-in counts, and two switches. state.h describes them."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("launches", "synchronizations", "graph_launches", "pinned_allocations"),
            *("must_assert", "reads_zeros"),
        )
    ]

    @classmethod
    def at(cls, path):
        """Map the file, and make it if it is new. STAND_IN_PANEL names it to the stand-in."""
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


def is_possible():
    """Whether this Python has a CUDA 13 build of torch."""
    return (PACKAGES / "torch/lib/libtorch_cuda.so").exists() and all(map(Path.exists, INCLUDES))


@functools.cache
def folder():
    """Return the folder of its libraries, which are built if need be."""
    sources = sorted(path for path in SOURCES.iterdir() if path.is_file())
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for source in sources:
        digest.update(source.read_bytes())
    built = platformdirs.user_cache_path("outboard") / "stand-in" / digest.hexdigest()[:16]
    built.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(built.with_suffix(".lock")):
        if not built.exists():
            _build(built)
    return built


def variables():
    """Return the variables under which a program finds two stand-in GPUs."""
    return {
        "LD_PRELOAD": f"{folder()}/libcuda.so.1:{folder()}/{_COMPILER}",
        "TRITON_LIBCUDA_PATH": str(folder()),
        # What the stand-in "compiles" must never reach a cache that a real GPU would use.
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(folder() / "inductor"),
    }


def _build(folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        built = Path(scratch, "built")
        built.mkdir()
        library, code, stubs = built / "libcuda.so.1", Path(scratch, "all.o"), Path(scratch, "s.c")
        unit = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
        flags = ["-O2", "-fPIC", "-w", *(f"-I{include}" for include in INCLUDES)]
        compiling = ["c++", "-std=c++20", *flags, "-c", "-xc++", "-", "-o", code]
        subprocess.run(compiling, input=unit, text=True, check=True)
        with code.open("rb") as file:
            symbols = ELFFile(file).get_section_by_name(".symtab").iter_symbols()
            defined = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        stubs.write_text("".join(_stubs(defined)))
        linking = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(["c++", *flags, code, "-xc", stubs, *linking], check=True)
        # PyTorch opens this one by name, and then finds the calls in the library that it needs.
        Path(scratch, "versions").write_text(f"{_COMPILER} {{}};")
        naming = f"-Wl,-soname,{_COMPILER},--version-script,{scratch}/versions,--no-as-needed"
        subprocess.run(["c++", "-shared", naming, library, "-o", built / _COMPILER], check=True)
        for name in ("libcuda.so", "libcublas.so.13", "libcublasLt.so.13"):
            (built / name).symlink_to(library.name)  # The last two are for the shim's server.
        built.rename(folder)


def _stubs(defined):
    """Every other declared call succeeds, and says that it needs no workspace."""
    for header in HEADERS:
        text = next(path for folder in INCLUDES if (path := folder / header).exists()).read_text()
        text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", text)
        versioned = dict(re.findall(r"#define\s+(cu\w+)\s+(?:\w+\()?(cu\w+_v\d)", text))
        for name, parameters, compiler_call in _DECLARATION.findall(text):
            parameters = parameters.split(",") if _SIZE_QUERY.search(name) else []
            names = ", ".join(f"void *p{n}" for n in range(len(parameters)))
            clearing = "".join(
                f"if (p{n}) *({'int' if found[1] == 'int' else 'long'} *)p{n} = 0; "
                for n, parameter in enumerate(parameters)
                if (found := _SIZE_RESULT.match(parameter.strip()))
            )
            for symbol in {name or compiler_call, versioned.get(name)} - defined - {None}:
                defined.add(symbol)
                yield f"int {symbol}({names}) {{ {clearing}return 0; }}\n"
