import os
import pty
import shlex
import signal
import subprocess
import sys
import zlib

import pytest

import rig
from mock_gpus import FULL, HANGS, uuid_of

# It does what torch does at its first CUDA call, through the stand-in driver.
JOB = """
import ctypes, os
print("mask", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
driver = ctypes.CDLL("libcuda.so.1")
if driver.cuInit(0):
    raise RuntimeError("No CUDA GPUs " + "are available")
if driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0):
    raise RuntimeError("CUDA error: out of " + "memory")
"""


def watch(machine, source, *flags, **variables):
    return machine.run("watch", *flags, "--", sys.executable, "-c", source, **variables)


def masks(done):
    return [line.partition(" ")[2] for line in done.stdout.splitlines()]


def test_output_and_exit_code_pass_untouched(machine):
    source = r"import os; os.write(1, b'a\r\x1b[1m\xff' * 99999); os.write(2, b'e\0'); exit(3)"
    command = [*rig.OUTBOARD, "watch", "--", sys.executable, "-c", source]
    done = subprocess.run(command, capture_output=True, env=rig.environment(**machine.variables))
    assert (done.returncode, done.stdout) == (3, b"a\r\x1b[1m\xff" * 99999)
    assert done.stderr.startswith(b"e\0outboard: The command failed")
    assert watch(machine, "print('CUDA out of memory.')").stderr == ""


def test_a_terminal_stays_a_terminal():
    screen, terminal = pty.openpty()
    source = "import os; print(os.isatty(1), os.isatty(2))"
    subprocess.run(
        [*rig.OUTBOARD, "watch", "--", sys.executable, "-c", source],
        stdout=terminal,
        stderr=terminal,
    )
    assert os.read(screen, 100) == b"True True\r\n"


@pytest.mark.parametrize(
    ("gpus", "contexts", "variables", "expected"),
    [
        (["used=16300", "used=9000", ""], {0: FULL}, {}, ["None", uuid_of(2)]),
        (["", "used=16300", "ecc=1"], {1: FULL}, {"CUDA_VISIBLE_DEVICES": 1}, ["1", uuid_of(0)]),
        ([""], {}, {"CUDA_VISIBLE_DEVICES": 5}, ["5", uuid_of(0)]),
        (
            ["used=16300", "", ""],
            {0: FULL},
            {"CUDA_VISIBLE_DEVICES": "0,1"},
            ["0,1", f"{uuid_of(1)},{uuid_of(2)}"],
        ),
        (
            ["", "used=16300", "used=9000"],
            {1: FULL},
            {"CUDA_VISIBLE_DEVICES": 1, "SLURM_JOB_ID": 7, "SLURM_JOB_GPUS": "1,2"},
            ["1", uuid_of(2)],
        ),
    ],
)
def test_a_job_runs_again_on_a_gpu_that_works(machine, gpus, contexts, variables, expected):
    machine.has(*gpus, contexts=contexts)
    done = watch(machine, JOB, "--retry", **variables)
    assert (done.returncode, masks(done)) == (0, expected), done.stderr
    assert ("Also free: GPU 1." in done.stderr) == (not variables)


@pytest.mark.parametrize(
    "start",
    [["env", "CUDA_VISIBLE_DEVICES=1"], ["sh", "-c", 'CUDA_VISIBLE_DEVICES="1" exec "$@"', "sh"]],
)
def test_a_mask_in_the_command_is_replaced(machine, start):
    machine.has("", "used=16300", contexts={1: FULL})
    done = machine.run("watch", "--retry", "--", *start, sys.executable, "-c", JOB)
    assert (done.returncode, masks(done)) == (0, ["1", uuid_of(0)]), done.stderr


def test_a_mask_that_the_program_sets_is_named_and_its_code_is_not_blamed(machine):
    machine.has("used=16300", "", contexts={0: FULL})
    done = watch(machine, f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'{JOB}", "--retry")
    assert "sets CUDA_VISIBLE_DEVICES=0 itself" in done.stderr and "cuda-oom" not in done.stderr


def test_it_stays_in_its_allocation_and_says_who_holds_that(machine):
    machine.has("used=16300\nproc pid=1 mem=16000", "", contexts={0: FULL})
    done = watch(machine, JOB, "--retry", CUDA_VISIBLE_DEVICES=0, PBS_JOBID="7.pbs")
    assert (done.returncode, masks(done)) == (1, ["0"])
    assert "is held by process 1 " in done.stderr and "not allocated to this job" in done.stderr


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("{}['lr']", "error in the program itself"),
        (
            "exit('CUDA error: device-side assert triggered')",
            "CUDA_LAUNCH_BLOCKING=1 outboard watch",
        ),
        ("exit('CUDA error: out of memory')", "cuda-oom"),
        ("os.kill(os.getpid(), 9)", "host-oom-kill"),
        ("os.kill(os.getpid(), 11)", "native-crash"),
    ],
)
def test_a_fault_of_the_code_is_never_retried(machine, ending, words):
    machine.has("", "")
    done = watch(machine, JOB + ending, "--retry")
    assert done.returncode and masks(done) == ["None"] and words in done.stderr


@pytest.mark.slow
def test_a_job_that_hangs_at_its_first_cuda_call_is_moved(machine):
    machine.has("", "", contexts={1: HANGS}, cuda_order=[1, 0])
    done = watch(machine, JOB, "--retry", "--quiet-seconds", "1")
    assert (done.returncode, masks(done)) == (0, ["None", uuid_of(0)]), done.stderr
    assert "GPU 1 does not answer" in done.stderr and "line 7 in <module>" in done.stderr


def test_a_quiet_job_is_shown_where_it_is_and_left_alone(machine):
    machine.has("util=0")
    source = (
        "import os\ndef load_batch(): os.read(0, 1)\nchild = os.fork()\nload_batch()\nchild "
        "and os.wait()"
    )
    command = [
        *rig.OUTBOARD,
        "watch",
        "--retry",
        "--quiet-seconds",
        "1",
        "--",
        sys.executable,
        "-c",
        source,
    ]
    with subprocess.Popen(
        command, env=rig.environment(**machine.variables), stdin=-1, stderr=-1, text=True
    ) as job:
        said = [job.stderr.readline() for _ in range(3)]
        job.communicate("xx")
    assert "GPU 0 is idle" in said[0] and said[1].count(",") == 1 and "in load_batch" in said[2]
    assert job.returncode == 0


def test_a_job_that_is_told_to_stop_is_not_retried(machine):
    machine.has("", "")
    source = "import time; print('No CUDA GPUs are available', flush=True); time.sleep(100)"
    command = [*rig.OUTBOARD, "watch", "--retry", "--", sys.executable, "-c", source]
    with subprocess.Popen(
        command, env=rig.environment(**machine.variables), stdout=-1, stderr=-1
    ) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert job.communicate() == (b"", b"") and job.returncode == 143


def test_a_retry_gets_the_same_input_and_leaves_what_was_not_read(machine, tmp_path):
    machine.has("used=16300", "", contexts={0: FULL})
    reading = "import sys, zlib; print('read', zlib.crc32(open(0, 'rb', 0).read(SIZE) or b''))"
    data = bytes(range(256)) * 999
    (tmp_path / "data").write_bytes(b"skipped" + data)
    command = shlex.join([*rig.OUTBOARD, "watch", "--retry", "--", sys.executable, "-c"])
    for line, size, rest in [
        ('tail -c +8 data | { @ "$0"; wc -c; }', -1, 0),
        ('tail -c +8 data | { @ "$0"; wc -c; }', 10, len(data) - 10),
        ('{ head -c 7 >/dev/null; @ "$0"; wc -c; } < data', 10, len(data) - 10),
    ]:
        source = reading.replace("SIZE", str(size)) + JOB
        done = rig.run(
            ["sh", "-c", line.replace("@", command), source], tmp_path, **machine.variables
        )
        lines = rig.output_of(done).splitlines()
        assert lines[0:4:2] == [f"read {zlib.crc32(data[: len(data) - rest])}"] * 2
        assert int(lines[4]) == rest


def test_an_input_that_is_too_large_to_repeat_stops_the_retry(machine):
    machine.has("used=16300", "", contexts={0: FULL})
    limit = "from outboard.diagnose.watch import inputs; inputs.MAX_RECORDED_BYTES = 9999"
    command = [*rig.command_of(limit)[:-1], "watch", "--retry", "--", sys.executable, "-c"]
    source = f"import sys; assert len(sys.stdin.read()) == 99999{JOB}"
    done = rig.run([*command, source], input="x" * 99999, **machine.variables)
    assert masks(done) == ["None"] and "its input cannot be repeated" in done.stderr


SPAWNED = "import sys; print('[rank0]:', file=sys.stderr)"
LAUNCHED = "import os; os.environ['LOCAL_WORLD_SIZE'] = '4'"
HOLDING = """
import os, re, time
path = os.environ["MOCK_NVML"]
text = open(path).read()
held = re.sub("(?m)^gpu .*", rf"\\g<0>\\nproc pid={os.getpid()} mem=1", text, count=4)
open(path + ".new", "w").write(held)
os.replace(path + ".new", path)
time.sleep(3)
open(path, "w").write(text)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "spare", "is_retried"),
    [(LAUNCHED, 1, True), (LAUNCHED, 0, False), (SPAWNED, 1, False), (HOLDING, 1, True)],
)
def test_a_retry_has_as_many_gpus_or_does_not_happen(machine, start, spare, is_retried):
    machine.has("used=16300", *[""] * (3 + spare), contexts={0: FULL})
    done = watch(machine, start + JOB, "--retry")
    if is_retried:
        assert masks(done)[1].split(",") == [uuid_of(index) for index in (1, 2, 3, 4)], done.stderr
    else:
        assert masks(done) == ["None"] and f"it had {4 + spare} GPUs" in done.stderr
