"""Real servers and real programs for the tests, all on loopback ports of their own."""

import contextlib
import functools
import gc
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy
import psutil
import pytest

import stand_in

ROOT = Path(__file__).parent.parent
TOKEN = "a-token-for-the-tests"
OUTBOARD = [sys.executable, "-m", "outboard"]
PATIENCE = 120

# What the shared server, and each that names no device, runs on.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
assert DEVICE in ("cpu", "stand-in", "cuda"), "TEST_DEVICE must be cpu, stand-in or cuda"
NATIVE = "cpu" if DEVICE == "cpu" else "cuda"  # PyTorch's name for it.
HAS_VALUES = DEVICE != "stand-in"
IS_FULL = os.environ.get("TEST_FULL") == "1"  # Long sweeps run whole, and not a seeded sample.
RUNS_SLOW_TESTS = IS_FULL or DEVICE == "cuda" or bool(os.environ.get("CI"))
HALF = os.environ.get("TEST_HALF", "")  # Of the slow tests. Both run if none is named.
assert HALF in ("", "0", "1"), "TEST_HALF must be 0 or 1"


def environment(**variables):
    """The test's own environment, with these variables set. None removes one."""
    merged = {**os.environ, "RGPU_TOKEN": TOKEN, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def device_variables(folder):
    """Return the variables that make DEVICE what a program finds as cuda."""
    if DEVICE != "stand-in":
        return {}
    stand_in.Panel.at(folder / "panel")
    return stand_in.variables() | {"STAND_IN_PANEL": str(folder / "panel")}


@functools.cache
def panel():
    """The stand-in's counts, over every process of this run. On another device they stay 0."""
    return (
        stand_in.Panel.at(os.environ["STAND_IN_PANEL"])
        if DEVICE == "stand-in"
        else stand_in.Panel()
    )


@contextlib.contextmanager
def reading_zeros():
    """A stand-in's results are stale bytes. Here they are zeros, so what reads them repeats."""
    panel().reads_zeros = 1
    try:
        yield
    finally:
        panel().reads_zeros = 0


def lacking(program):
    """Skip the test, except in CI, which installs every system program that the tests use."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


@contextlib.contextmanager
def small_disk(folder, size_bytes):
    if run(["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "none", folder]).returncode:
        lacking("root, to mount a disk")
    try:
        yield
    finally:
        run(["umount", folder])


def wait_until(is_true, seconds=60):
    """Tests tell "at once" from "after a session's grace" by this, so it stays well below that."""
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        first_line = process.stdout.readline()
        assert first_line.startswith("LISTENING "), self.log()
        self.address = first_line.split()[1]
        self.port = int(self.address.rpartition(":")[2])

    def log(self):
        return self._log.read_text()

    def sessions(self):
        return [child for child in self.process.children() if not is_gone(child)]


def park(server):
    """Park every session of a server that goes on."""
    for session in server.sessions():
        session.terminate()
        wait_until(lambda session=session: is_gone(session))


@contextlib.contextmanager
def serving(*options, command=(*OUTBOARD, "serve"), device=NATIVE, **variables):
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = psutil.Popen(
            [*command, "--device", device, "--port", "0", *options],
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        try:
            yield Server(process, Path(log.name))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait(PATIENCE)
            process.stdout.close()


def command_of(preparation):
    """Return `outboard serve`, in an interpreter that first runs this line."""
    source = f"{preparation}; from outboard.cli.main import main; main()"
    return [sys.executable, "-c", source, "serve"]


def run(command, cwd=None, input="", patience=4 * PATIENCE, **variables):
    return subprocess.run(
        list(map(str, command)),
        env=environment(**variables),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=patience,  # The first program may have to build the core.
    )


def python(source, *arguments, **variables):
    """Run source in a new interpreter."""
    return run([sys.executable, "-c", textwrap.dedent(source), *arguments], **variables)


@contextlib.contextmanager
def running(source, **variables):
    """Start source in a new interpreter. It prints a line when ready, and may then read one."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-u", "-c", textwrap.dedent(source)]
    with psutil.Popen(command, env=environment(**variables), text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def megabytes(process):
    return process.memory_info().rss / 2**20


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@functools.cache
def device_count():
    """How many devices the shared server has."""
    return (
        2
        if DEVICE != "cuda"
        else int(output_of(python("import torch; print(torch.cuda.device_count())")))
    )


@functools.cache
def has_gpu():
    """Whether there is a real one."""
    source = "import torch; print(torch.cuda.is_available())"
    return DEVICE != "stand-in" and output_of(python(source)) == "True"


def assert_close(actual, expected, **options):
    """As torch's, for tensors on any devices. With no values, shapes and dtypes must agree."""
    import torch
    from torch.utils._pytree import tree_map_only

    def read(tensor):
        on_host = tensor.detach().cpu()
        return on_host if HAS_VALUES else torch.zeros_like(on_host)

    if DEVICE == "cuda":  # It adds up in another order than the CPU.
        options = {"rtol": 2e-3, "atol": 1e-4} | options
    torch.testing.assert_close(*tree_map_only(torch.Tensor, read, (actual, expected)), **options)


def holds(tensor, values):
    """Whether `tensor.tolist()` gives these. With no values, it must be readable in their shape."""
    found = tensor.tolist()
    return found == values if HAS_VALUES else numpy.shape(found) == numpy.shape(values)


@contextlib.contextmanager
def counting():
    """Yield a dict that, after the block, holds what it added to rgpu.stats()."""
    import rgpu

    before, added = rgpu.stats(), {}
    gc.disable()  # Collecting an earlier test's graphs and generators sends messages too.
    try:
        yield added
    finally:
        gc.enable()
    after = rgpu.stats()
    added.update({name: after[name] - before[name] for name in after if name != "verdict"})


def cache_home():
    """Where the core is built already. A test host that must import rgpu borrows it."""
    return os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
