import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import rig
from mock_gpus import FULL, HANGS, uuid_of
from outboard import settings
from outboard.diagnose.redact import redact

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


def test_a_report_has_the_last_failure_and_no_secret(machine, server):
    machine.has('name="Mock H100"')
    source = (
        "import os, torch, rgpu; print(os.environ['RGPU_TOKEN'], '```'); torch.ones(1, "
        "device='rgpu') + torch.ones(2)"
    )
    text = machine.run(
        "report",
        "--",
        sys.executable,
        "-c",
        source,
        "--api-key",
        "hunter2",
        XDG_CACHE_HOME=cache(machine),
        RGPU_OPSERVER=server.address,
    ).stdout
    assert all(
        words in text
        for words in (
            "mixed-devices",
            "Mock H100",
            "580.65.06",
            "messages: ",
            "CPU (test mode)",
            "## Reproducer",
            "````text",
        )
    )
    stored = (machine.folder / "outboard/last-failure.json").read_text()
    assert not any(secret in text + stored for secret in (rig.TOKEN, "hunter2"))
    assert (
        machine.run("report").stdout.partition("## Command")[2] == text.partition("## Command")[2]
    )
    assert json.loads(stored)["version"] == 1


def cache(machine):
    """A cache folder of the test's own, which has the compiled core."""
    (machine.folder / "outboard").mkdir()
    (machine.folder / "outboard/core").symlink_to(settings.cache_folder() / "core")
    return machine.folder


@pytest.mark.parametrize(
    "text",
    [
        "pip install --index-url https://me:SECRET@mirror.example/simple",
        "postgres://me:SEC@RET@db/x https://h/x?a=1&token=SECRET&sig=SECRET",
        "HF_TOKEN=SECRET AWS_SECRET_ACCESS_KEY='a SECRET' --hf-token SECRET --password=SECRET",
        '{"api_key": "SECRET"} Authorization: Bearer abcSECRETdef',
        "login(hf_aaaaaaaaaaSECRETaaaaaa) sk-proj-aaaaaaaaaaSECRET",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nSECRET\n-----END OPENSSH PRIVATE KEY-----",
        r"/home/SECRET/a.py /Users/SECRET/b /glade/u/home/SECRET/c C:\Users\SECRET\d",
    ],
)
def test_secrets_and_homes_are_removed(text):
    assert "RET" not in redact(text).replace("AWS_SECRET", "")


def test_redacting_keeps_what_a_reader_needs():
    text = "max_tokens=512 tokenizer: gpt2 KeyError: 'loss' https://example.org/a@b /usr/lib/root"
    assert redact(text) == text
