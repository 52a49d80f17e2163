"""A program is the same under every command that takes one."""

import os
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rig

SHOW = """
import os, sys
os.write(1, ascii([sys.argv[1:], sys.stdin.buffer.read()]).encode() + b"\\xff\\r\\0")
os.write(2, b"<on stderr>")
sys.exit(3)
"""
WRAPPERS = {
    "run": ["run", "--server", "{server}"],
    "watch": ["watch"],
    "retry": ["watch", "--retry"],
    "report": ["report"],
    "profile": ["profile"],
    "launch": ["launch", "--gpus-per-node", "1"],
    "lease": ["lease"],
    "job": ["job", "new", "--site", "slurm", "--venv", sys.prefix, "-o", "job.sh"],
}
ODD = ["--name", "--n", "-o", "--help", "--", "", ":", "$$x", "${local_rank}", "a b", "'", "\udcff"]
words = st.sampled_from([*ODD, "--json", "--wait", "--", "-m", "{{id}}", "*", "\n", "~"]) | st.text(
    st.characters(exclude_characters="\0", codec="utf-8"), max_size=5
)


def cases(*names):
    """Those that start torchrun take some seconds for each program."""
    return [pytest.param(n, marks=[pytest.mark.slow] * (n == "launch")) for n in names]


def call(command, machine, **how):
    variables = rig.environment(**machine.variables)
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": b"", **how}
    return subprocess.run(command, cwd=machine.folder, env=variables, timeout=rig.PATIENCE, **how)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
@settings(max_examples=12 if rig.IS_FULL else 1)
@given(arguments=st.lists(words, max_size=6), data=st.binary())
@example(arguments=ODD, data=b"\xff\r\n" * 9999)
@example(arguments=["--", "--time", "1"], data=b"")
def test_a_program_gets_the_same_arguments_input_and_output(name, machine, server, arguments, data):
    machine.has("")
    (machine.folder / "show.py").write_text(SHOW)
    plain = call([sys.executable, "show.py", *arguments], machine, input=data)
    wrapper = [word.format(server=server.address) for word in WRAPPERS[name]]
    done = call([*rig.OUTBOARD, *wrapper, "show.py", *arguments], machine, input=data)
    if name == "job":
        done = call(["bash", "job.sh"], machine, input=data)
        done.stdout = done.stdout.split(b"\n", 2)[2]  # The job first names its Python and torch.
        (machine.folder / "job.sh").unlink()
    assert plain.stderr in done.stderr
    if name == "report":
        assert plain.stdout in done.stderr
    else:
        assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("name", cases("watch", "retry", "launch"))
@pytest.mark.parametrize("source", ["print('row')", "while True: print('row')"])
def test_output_that_cannot_be_written_fails(name, source, machine):
    (machine.folder / "rows.py").write_text(source)
    with open("/dev/full", "w") as full:
        done = call([*rig.OUTBOARD, *WRAPPERS[name], "rows.py"], machine, stdout=full)
    assert done.returncode != 0 and b"No space left" in done.stderr


@pytest.mark.parametrize("name", cases("watch", "launch"))
def test_a_save_in_the_background_goes_on_and_can_print(name, machine):
    (machine.folder / "train.py").write_text(
        "import subprocess\n"
        "subprocess.Popen('until [ -e go ]; do sleep 0.1; done; echo saved', shell=True)"
    )
    command = [*rig.OUTBOARD, *WRAPPERS[name], "train.py"]
    variables = rig.environment(**machine.variables)
    with subprocess.Popen(command, cwd=machine.folder, env=variables, stdout=-1) as wrapper:
        assert wrapper.wait(rig.PATIENCE) == 0
        (machine.folder / "go").touch()
        assert wrapper.stdout.read() == b"saved\n"


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 9])
def test_profile_leaves_the_programs_own_profiler_and_trace(steps, machine):
    (machine.folder / "train.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
        f"for _ in range({steps} - 3): optimizer.step()\n"
        "with torch.profiler.profile() as own:\n"
        f"    for _ in range({steps}): optimizer.step()\n"
        "    torch.ones(1).flip(0)\n"
        "own.export_chrome_trace('trace.json')\n"
    )
    done = call([*rig.OUTBOARD, "profile", "--trace", "trace.json", "train.py"], machine)
    assert "aten::flip" in (machine.folder / "trace.json").read_text()
    assert (
        (b"trace-2.json" in done.stdout)
        == (machine.folder / "trace-2.json").exists()
        == bool(steps)
    )
