"""A program that must be registered before it runs, as under a lease."""

import rig

START = """
import os, sys, threading
from outboard.process.foreground import run_program
def register(pid):
    assert os.getpid() == parent and not os.path.exists(sys.argv[1])
    print(pid, flush=True)
    {then}
parent = os.getpid()
sys.exit(run_program({command}, {{}}, print, before_exec=register))
"""
MARK = '["sh", "-c", \'echo $$; touch "$0"\', sys.argv[1]]'


def test_the_parent_registers_the_child_before_the_program_runs(tmp_path):
    done = rig.python(START.format(then="pass", command=MARK), tmp_path / "ran")
    registered, own = rig.output_of(done).split()
    assert registered == own and (tmp_path / "ran").exists()


def test_the_program_never_runs_if_that_fails_or_the_parent_dies(tmp_path):
    for then, code in (("raise KeyError('refused')", 1), ("os.kill(parent, 9)", -9)):
        done = rig.python(START.format(then=then, command=MARK), tmp_path / "ran")
        assert (done.returncode, len(done.stdout.split())) == (code, 1), done.stderr
        assert not (tmp_path / "ran").exists()


def test_a_missing_program_is_still_named(tmp_path):
    done = rig.python(START.format(then="pass", command=["no-such-program"]), tmp_path / "ran")
    assert done.returncode == 127 and "Cannot run 'no-such-program'" in done.stdout
