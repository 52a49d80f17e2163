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
# The calls of those libraries. NVRTC and the linker, which need no GPU, are not among them.
_CALL = re.compile(
    r"(__)?(cu|cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|nccl|npp[is]?|nvjpeg)[A-Z]"
)
_NVIDIAS_TOOLS = ("libnv", "libcupti", "libcufile")  # What they import is no matter of a program's.


class Loaded(msgspec.Struct, frozen=True):
    path: str
    is_shim: bool


class Findings(msgspec.Struct, frozen=True):
    libraries: list[Loaded]
    missing_calls: list[
        str
    ]  # Calls that a file imports, and may never make, but that nothing serves.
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
    libraries, wanted, problems = [], set[str](), []
    served = {symbol for library in LIBRARIES for symbol in library.exports}
    for path in dict.fromkeys(paths):
        if found := _NVIDIA.match(path.name):
            libraries.append(Loaded(str(path), path.parent == shim_folder.resolve()))
            ours = next((each.soname for each in LIBRARIES if each.name == found[1]), None)
            if ours and not libraries[-1].is_shim:
                problems.append(
                    f"{path} is of another CUDA, or has another name. Build the program with "
                    f"CUDA 13, for {ours}."
                )
        elif not path.name.startswith(_NVIDIAS_TOOLS):
            imports, own, has_kernels = _read_elf(path)
            wanted |= imports
            served |= own
            if (
                has_kernels
                and "__cudaRegisterFatBinary" not in imports
                and not any(name.startswith(("cuModule", "cuLibrary")) for name in imports)
            ):
                problems.append(
                    f"{path} seems to have the CUDA runtime linked in statically. Rebuild it with "
                    "`nvcc -cudart shared`."
                )
    return Findings(libraries, sorted(wanted - served), problems)


def _read_elf(path: Path) -> tuple[set[str], set[str], bool]:
    """Return the CUDA calls that it imports, those that it defines, and whether it has kernels."""
    imports, own = set[str](), set[str]()
    with contextlib.suppress(OSError, ELFError), path.open("rb") as file:
        elf = ELFFile(file)
        names, table = elf.get_section_by_name(".dynstr"), elf.get_section_by_name(".dynsym")
        # Reading every symbol is slow, and most files name nothing of CUDA's.
        has_any = names and re.search(_CALL.pattern.encode(), names.data())
        symbols = table.iter_symbols() if has_any and isinstance(table, SymbolTableSection) else ()
        for symbol in symbols:
            if _CALL.match(symbol.name):
                (imports if symbol["st_shndx"] == "SHN_UNDEF" else own).add(symbol.name)
        return imports, own, elf.get_section_by_name(".nvFatBinSegment") is not None
    return set(), set(), False
