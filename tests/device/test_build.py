"""Building the core. The compiler here is a script that copies the real core, to save a minute."""

import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import rig
from outboard.device import build

IMPORT = "import rgpu; print('loaded')"


@pytest.fixture
def variables(tmp_path):
    compiler = tmp_path / "my compiler"
    real = shlex.quote(str(build.describe_build().folder / build.LIBRARY))
    compiler.write_text(f'#!/bin/sh\neval "$BEFORE"\ncp {real} lib\n')
    compiler.chmod(0o755)
    return {"XDG_CACHE_HOME": tmp_path / "cache", "CXX": shlex.quote(str(compiler))}


@pytest.mark.slow
def test_the_core_is_built_once_and_again_if_its_cache_is_damaged(variables):
    def is_built():
        done = rig.python(IMPORT, **variables)
        assert rig.output_of(done) == "loaded"
        return "Building the native core" in done.stderr

    assert is_built() and not is_built()
    [library] = variables["XDG_CACHE_HOME"].rglob("*.so")
    whole = library.read_bytes()
    for damaged in (b"damaged", whole[: len(whole) // 2], whole[:4096].ljust(len(whole), b"\0")):
        library.write_bytes(damaged)
        assert is_built()


@pytest.mark.slow
def test_a_killed_build_blocks_nobody(variables):
    killed = rig.python(IMPORT, **variables, BEFORE="kill -9 $PPID; exit")
    assert killed.returncode == -signal.SIGKILL
    assert rig.output_of(rig.python(IMPORT, **variables)) == "loaded"


@pytest.mark.slow
def test_two_first_imports_share_one_build(variables, tmp_path):
    env = rig.environment(**variables, BEFORE=f"echo >> {tmp_path}/builds; sleep 2")
    both = [subprocess.Popen([sys.executable, "-c", IMPORT], env=env) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert (tmp_path / "builds").read_text() == "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"CXX": None, "PATH": "/nowhere"}, "none is on PATH. Install one with"),
        ({"CXX": "no-such-c++"}, "CXX names 'no-such-c++'"),
        ({"BEFORE": "echo 'x.cpp: error: too old' >&2; exit 1"}, "error: too old"),
        ({"XDG_CACHE_HOME": shutil.which("sh")}, "set XDG_CACHE_HOME"),
    ],
)
def test_a_build_that_cannot_work_says_why(variables, change, words):
    done = rig.python(IMPORT, **variables | change)
    assert "BuildFailed" in done.stderr and words in done.stderr
