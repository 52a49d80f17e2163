"""Add the symbols that NVIDIA's libraries export to the shim's lists. None is ever taken out.

python tests/find_shim_names.py PATH/libcuda.so.1 PATH/libcudart.so.13 ...
"""

import re
import sys
import textwrap
from pathlib import Path

from elftools.elf.elffile import ELFFile

import cuda_kit
from outboard.shim.calls import LIBRARIES, NAMES


def exports_of(path):
    with open(path, "rb") as file:
        return {
            symbol.name
            for symbol in ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["type"] == "STT_FUNC"
        }


def without_a_status():
    """cuBLAS's first interface, mostly. Its routines return their result, or nothing."""
    text = "".join(path.read_text() for path in (cuda_kit.KIT / "include").glob("cublas*.h"))
    found = re.findall(r"([\w*]+)\s+CUBLASWINAPI\s+(cublas\w+)\s*\(", text)
    return {name for returns, name in found if not returns.startswith("cublasStatus")}


def write(name, symbols):
    (NAMES / f"{name}.txt").write_text(textwrap.fill(" ".join(sorted(symbols)), 100) + "\n")


if __name__ == "__main__":
    for library in LIBRARIES:
        given = (path for path in sys.argv[1:] if Path(path).name.startswith(f"lib{library.name}."))
        write(library.name, library.symbols.union(*map(exports_of, given)))
    write("no-status", without_a_status())
