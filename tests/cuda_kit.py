"""NVIDIA's compiler and headers, from their wheels; and stand-in libraries for a shim server."""

import contextlib
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil

import rig

KIT = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
SOURCES = rig.ROOT / "tests/shim"


def compile_with(*command):
    rig.output_of(rig.run(command))


def nvcc(output, source, *flags):
    """As users build it: against NVIDIA's own libraries, with their folder as its RPATH."""
    links = output.parent / "links"
    links.mkdir(exist_ok=True)
    for name in ("cudart", "cublas", "cublasLt"):
        with contextlib.suppress(FileExistsError):
            (links / f"lib{name}.so").symlink_to(KIT / f"lib/lib{name}.so.13")
    linking = [f"-L{links}", f"-L{KIT}/lib", "-Xlinker", f"--disable-new-dtags,-rpath,{KIT}/lib"]
    compile_with(
        KIT / "bin/nvcc", "--no-compress", "-arch=sm_75", "-o", output, source, *linking, *flags
    )
    return output


def build_stand_ins(folder):
    start = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{KIT}/include", "-o"]
    driver, blas = folder / "libcuda.so.1", folder / "libcublas.so.13"
    compile_with(*start, driver, SOURCES / "fake/driver.cpp", SOURCES / "fake/graphs.cpp")
    compile_with(*start, blas, SOURCES / "fake/blas.cpp", driver)
    (folder / "libcublasLt.so.13").symlink_to(blas)
    return folder


@contextlib.contextmanager
def serving(libraries, **variables):
    """With None, it uses this machine's real driver."""
    variables |= {"LD_LIBRARY_PATH": libraries} if libraries else {}
    command = [*rig.OUTBOARD, "shim", "serve", "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as cache,
        psutil.Popen(
            command,
            env=rig.environment(XDG_CACHE_HOME=cache, **variables),
            stdout=-1,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as server,
    ):
        server.cache = Path(cache)
        try:
            server.address = server.stdout.readline().split()[1]
            yield server
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.terminate()


def under_shim(server, *command):
    return [*rig.OUTBOARD, "run", "--shim", "--server", server.address, "--", *map(str, command)]


def stats_of(done):
    """Return the waits and the bytes that a run under OUTBOARD_STATS=1 reports."""
    return tuple(map(int, re.search(r"outboard: (\d+) waits, (\d+) bytes", done.stderr).groups()))
