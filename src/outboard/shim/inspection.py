"""Judge the files that a program loaded under the shim."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from outboard import settings
from outboard.process.foreground import run_program
from outboard.shim.build import variables_for
from outboard.shim.calls import LIBRARIES

MAX_LOG_BYTES = 16 << 20
_NVIDIA = re.compile(
    r"lib(cuda|cudart|cublas|cublasLt|cudnn\w*|cufft\w*|curand|cusolver\w*|cusparse\w*|nccl|npp\w+"
    r"|nvjpeg|cutensor)[.-]"
)


class Loaded(msgspec.Struct, frozen=True):
    path: str
    is_shim: bool


class Findings(msgspec.Struct, frozen=True):
    libraries: list[Loaded]
    missing_calls: list[str]  # Calls that a file imports, and may never make.
    problems: list[str]


def run_and_inspect(
    command: list[str],
    variables: dict[str, str],
    shim_folder: Path,
    keeps_stdout: bool,
    say: Callable[[str], None],
) -> tuple[int, Findings]:
    """With `keeps_stdout`, the program's own output goes to stderr."""
    with tempfile.NamedTemporaryFile() as log:
        variables = variables_for(shim_folder) | variables | {settings.SHIM_LOG.name: log.name}
        code = run_program(command, variables, say, (2 if keeps_stdout else None, None))
        lines = log.read(MAX_LOG_BYTES).splitlines()
    return code, inspect((Path(line.decode(errors="replace")) for line in lines), shim_folder)


def inspect(paths: Iterable[Path], shim_folder: Path) -> Findings:
    libraries, missing, problems = [], set[str](), []
    stubs = {symbol for library in LIBRARIES for symbol in library.stubs}
    paths = list(dict.fromkeys(paths))
    if any(path.name.startswith("libtorch") for path in paths):
        problems.append(
            "The program is PyTorch, which has its own device. Use `outboard run` without --shim."
        )
    for path in paths:
        if found := _NVIDIA.match(path.name):
            libraries.append(Loaded(str(path), path.parent == shim_folder.resolve()))
            if not libraries[-1].is_shim:
                problems.append(_of_stock(path, found[1]))
        elif not path.name.startswith(("libtorch", "libc10", "libnv")):
            imports, has_kernels = _read_elf(path)
            missing |= imports & stubs
            if (
                has_kernels
                and "__cudaRegisterFatBinary" not in imports
                and not any(n.startswith("cuModule") for n in imports)
            ):
                problems.append(
                    f"{path} seems to have the CUDA runtime linked in statically. Rebuild it with "
                    "`nvcc -cudart shared`."
                )
    return Findings(libraries, sorted(missing), problems)


def _of_stock(path: Path, name: str) -> str:
    ours = next((library.soname for library in LIBRARIES if library.name == name), None)
    if ours is None:
        return f"{path} has no shim, and NVIDIA's own cannot run on it."
    if path.name.startswith(ours):
        return (
            f"{path} is NVIDIA's own, loaded by its absolute path. The program must load {ours} "
            "by name."
        )
    return f"{path} is of another CUDA. Build the program with CUDA 13, for {ours}."


def _read_elf(path: Path) -> tuple[set[str], bool]:
    with contextlib.suppress(OSError, ELFError), path.open("rb") as file:
        elf = ELFFile(file)
        names, table = elf.get_section_by_name(".dynstr"), elf.get_section_by_name(".dynsym")
        # Reading every symbol is slow, and most files name nothing of CUDA's.
        has_any = names and re.search(rb"\0cu(da|blas|[A-Z])|__cuda", names.data())
        symbols = table.iter_symbols() if has_any and isinstance(table, SymbolTableSection) else ()
        imports = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        return imports, elf.get_section_by_name(".nvFatBinSegment") is not None
    return set(), False
