"""--lazy-reads changes PyTorch for its whole process, so its tests run in one of their own."""

import sys
from pathlib import Path

import pytest
import torch

import rig

WITH_THE_FLAG = """
import os, sys, pytest, rgpu

class KeepsTheFlag:
    @pytest.fixture(autouse=True)
    def flag(self, monkeypatch):
        monkeypatch.setenv("RGPU_LAZY_READS", "1")

options = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
sys.exit(pytest.main([*options, *sys.argv[1:]], [KeepsTheFlag()]))
"""


@pytest.mark.slow
@pytest.mark.values
def test_the_lazy_programs():
    programs = Path(__file__).with_name("lazy_programs.py")
    done = rig.python(WITH_THE_FLAG, programs, RGPU_LAZY_READS=1)
    assert done.returncode == 0, done.stdout + done.stderr


def test_reads_are_not_lazy_unasked():
    x, host = torch.ones(4, device="rgpu"), torch.zeros(4).pin_memory()
    with rig.counting() as added:
        assert type(x.sum().item()) is float
        host.copy_(x, non_blocking=True)
    assert added["waits"] == 2


@pytest.mark.slow
def test_the_option_of_run_reaches_the_program(server):
    source = "import torch; print(type(torch.ones(1, device='cuda').item()).__name__)"
    run = [*rig.OUTBOARD, "run", "--lazy-reads", "--server", server.address]
    assert "--lazy-reads" in rig.output_of(rig.run([*run, "--", sys.executable, "-c", source]))
