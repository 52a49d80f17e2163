"""`launch` and `job` on a real Slurm."""

import json
import shlex
import sys

import pytest
from slurm import cluster

import rig

pytestmark = pytest.mark.slow

LAUNCH = shlex.join([*rig.OUTBOARD, "launch"])
PLACE = 'echo "on $SLURMD_NODENAME:${LOCAL_RANK:-$SLURM_LOCALID}:$CUDA_VISIBLE_DEVICES"'
FOUR = ["node01:0:0,1", "node01:1:0,1", "node02:0:0,1", "node02:1:0,1"]
SUM = """
import sys, torch, outboard
rank, size, local = outboard.init_distributed(timeout=100)
torch.distributed.all_reduce(total := torch.ones(()))
sys.stdout.write(f"{rank}/{size}/{local}/{total.item():g}{sys.argv[1:] or ''}\\n")
"""
SAVING = """
import os, signal, sys, time
run, rank = os.environ.get("SLURM_RESTART_COUNT", 0), os.getenv("RANK", os.environ["SLURM_PROCID"])
saves = []
signal.signal(signal.SIGUSR1, lambda *_: saves.append(1))
os.write(1, f"ready {run}\\n".encode())
while not saves:
    time.sleep(0.05)
time.sleep(1)
os.write(1, f"saved {run}/{rank}/{len(saves)}\\n".encode())
"""


@pytest.fixture(scope="module")
def running(node, tmp_path_factory):
    with cluster(node, tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(running, tmp_path):
    running.folder = tmp_path
    (tmp_path / "sum.py").write_text(SUM)
    (tmp_path / "saving.py").write_text(SAVING)
    yield running
    running.clear()


def after(word, text):
    return sorted(line.split()[1] for line in text.splitlines() if line.startswith(f"{word} "))


def at_a_prompt(slurm, options, line):
    typed = f"{line}; exit\n"
    script = ("script", "-qec", f"srun {options} --pty bash --norc", "/dev/null")
    return slurm.run(*script, input=typed, TERM="dumb").stdout


@pytest.mark.parametrize(
    ("how", "options", "flags", "expected"),
    [
        ("salloc", "-N2 --gres=gpu:2", "", FOUR),
        ("salloc", "-N1 --gpus=2", "", FOUR[:2]),
        ("salloc", "-N2 --gpus=3 --ntasks-per-node=1", "", [*FOUR[:2], "node02:0:0"]),
        ("salloc", "-N2 --gpus=4", "--nodes 1", FOUR[:2]),
        ("salloc", "-N2 --gres=gpu:a1:2 -c4", "--nodes 1", FOUR[:2]),
        ("sbatch", "-N2 --gres=gpu:2", "", FOUR),
        ("sbatch", "-N2 --ntasks-per-node=1 --gpus-per-task=2 -c8", "", FOUR),
        ("sbatch", "-N2 --ntasks-per-node=2 --gpus-per-task=1", "", FOUR),
        ("sbatch", "-N2 --gpus-per-node=2 --cpus-per-gpu=3", "", FOUR),
        ("sbatch", "-N1 --ntasks=2 --gpus-per-task=1", "", FOUR[:2]),
        ("pty", "-N2 --gres=gpu:2", "", FOUR),
        ("pty", "-N2 --ntasks-per-node=2 --gpus-per-task=1 -c2", "", FOUR),
    ],
)
def test_each_gpu_gets_a_rank_however_it_was_asked_for(slurm, how, options, flags, expected):
    line = f"{LAUNCH} {flags} sh -c {shlex.quote(PLACE)}"
    if how == "sbatch":
        output = slurm.result(slurm.submit(*options.split(), "--wrap", line))
    elif how == "salloc":
        done = slurm.run("salloc", *options.split(), "sh", "-c", line)
        output = done.stdout + done.stderr
    else:
        output = at_a_prompt(slurm, options, line)
    assert after("on", output) == expected, output
    assert ("--overcommit" in output) == ("Warning: a node has only 1 core" in output)


def test_at_a_prompt_python_is_alone_and_a_step_has_ranks(slurm):
    show = "from outboard.cluster.launchers import *; import os; "
    show += "os.write(1, b'size %d\\n' % find_place(os.environ).size)"
    python = shlex.join([sys.executable, "-c", show])
    output = at_a_prompt(slurm, "--ntasks-per-node=2 -N1", f"{python}; srun --overlap {python}")
    assert after("size", output) == ["1", "2", "2"], output


def test_a_written_script_gets_what_it_asks_for_and_its_words(slurm):
    odd = ["it's $(touch x)", "a\nb", ":", "", "{{id}}"]
    options = ["--ram=1.5G", "--gpu-type=a1", "--qos=normal", "--directive=--comment=mine"]
    rig.output_of(slurm.job("new", "--nodes", 2, *options, "-o", "job.sh", "--", "sum.py", *odd))
    job = rig.output_of(slurm.job("submit", "job.sh"))
    output, record = slurm.result(job), slurm.output("scontrol", "show", "job", job)
    assert f"0/2/0/2{odd}" in output and f"1/2/0/2{odd}" in output, output
    assert "\ntorch: 2." in output and "exit code 0" in slurm.why(job)["meaning"]
    for fact in ("CPUs/Task=4", "MinMemoryNode=1.50G", "gpu:a1:1", "Comment=mine"):
        assert fact in record, record


def test_doctor_starts_itself_on_the_nodes_of_a_job(slurm):
    done = slurm.run("salloc", "-Q", "-N2", *rig.OUTBOARD, "doctor", "--distributed", "--json")
    assert done.stdout, done.stderr
    checks = {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert checks["gloo all-reduce"] == "passed", done.stdout


@pytest.mark.parametrize(
    ("directive", "name", "words"),
    [
        ("--time=10:00:00", "site-limit", "allows 8 hours, not 10"),
        ("--time=10:00:00 -p urgent,debug", None, None),
        ("--gres=gpu:8", "site-limit", "at most 2 GPU(s), not 8"),
        ("-p nosuch", "job-rejected", "no partition 'nosuch'"),
        ("--mem=900G", "job-rejected", "node configuration is not available"),
        ("--nodse=2", "job-rejected", "unrecognized option"),
        ("-o logs/%j.out", "no-log-folder", "no folder logs"),
    ],
)
def test_a_check_asks_the_scheduler(slurm, directive, name, words):
    (slurm.folder / "job.sh").write_text(f"#!/bin/sh\n#SBATCH {directive}\ntrue\n")
    done = slurm.job("check", "--json", "job.sh")
    found = [(m["id"], words in m["problem"]) for m in json.loads(done.stdout)["mistakes"]]
    assert (done.returncode, found) == ((1, [(name, True)]) if name else (0, [])), done.stdout
    assert not slurm.output("squeue", "-h")


def start_saving(slurm, *options):
    line = ["new", "--gpus-per-node=2", *options, "-o", "job.sh", "saving.py"]
    rig.output_of(slurm.job(*line))
    return rig.output_of(slurm.job("submit", "job.sh"))


def await_ranks(slurm, job, run, count):
    rig.wait_until(lambda: slurm.log(job).count(f"ready {run}") == count, rig.PATIENCE)


def check_why_and_start_again(slurm, job):
    slurm.wait_for(job, "PENDING")
    assert "queued again" in slurm.why(job)["meaning"]
    slurm.start_again(job)


@pytest.mark.parametrize(("nodes", "flags"), [(1, []), (1, ["--batch"]), (2, ["--batch"])])
def test_a_warning_reaches_each_rank_once(slurm, nodes, flags):
    job = start_saving(slurm, f"--nodes={nodes}")
    await_ranks(slurm, job, 0, 2 * nodes)
    slurm.output("scancel", "--signal=USR1", *flags, job)
    assert after("saved", slurm.result(job)) == [f"0/{rank}/1" for rank in range(2 * nodes)]
    assert slurm.state(job) == "COMPLETED"


def test_a_job_is_queued_again_as_often_as_it_may_and_keeps_its_log(slurm):
    job = start_saving(slurm, "--nodes=2", "--requeue=1")
    for run in (0, 1):
        await_ranks(slurm, job, run, 4)
        slurm.output("scancel", "--signal=USR1", "--batch", job)
        if run == 0:
            check_why_and_start_again(slurm, job)
    output = slurm.result(job)
    assert after("saved", output) == [f"{run}/{rank}/1" for run in (0, 1) for rank in range(4)]
    assert "not queued again" in output and slurm.why(job)["restarts"] == 1


def test_a_preempted_job_waits_and_is_judged_by_its_last_run(slurm):
    line = '[ -z "$SLURM_RESTART_COUNT" ] && echo ready 0 && sleep 99; echo Disk quota exceeded'
    job = slurm.submit("-N2", "--exclusive", "--open-mode=append", "--wrap", f"{line}; exit 3")
    await_ranks(slurm, job, 0, 1)
    slurm.output("srun", "-p", "urgent", "true")
    check_why_and_start_again(slurm, job)
    assert "PREEMPTION" in slurm.result(job)
    found = slurm.why(job)
    assert (found["exit_code"], found["diagnosis"]["cause"]) == (3, "disk-full")
    assert slurm.log(job).splitlines()[found["diagnosis"]["line"] - 1] == "Disk quota exceeded"


def test_a_waiting_job_has_a_place_and_an_allocation(slurm):
    slurm.output("sacctmgr", "-i", "add", "account", "lab", "GrpTRESMins=gres/gpu=600")
    slurm.output("sacctmgr", "-i", "add", "user", "root", "account=lab")
    wait = ("--wrap", "sleep 99")
    rig.wait_until(lambda: not slurm.run("sbatch", "--test-only", "-Alab", *wait).returncode)
    slurm.wait_for(slurm.submit("-Aroot", "-N2", "--exclusive", *wait), "RUNNING")
    slurm.submit("-Aroot", *wait)
    job, held = slurm.submit("-Alab", "--nice=9", *wait), slurm.submit("--hold", *wait)
    found = slurm.why(job)
    assert found["queue"] == {"name": "debug", "running": 1, "waiting": 3, "place": 2}
    assert found["hours_left"] == {"GPU": 10} and "10 GPU hours" in slurm.job("why", job).stdout
    assert f"scontrol release {held}" in slurm.job("why", held).stdout


def test_a_job_that_has_ended_is_explained_also_when_only_the_database_has_it(slurm, tmp_path):
    full = slurm.submit("--wrap", "echo OSError: No space left on device; exit 1")
    unlogged = slurm.submit("-o", "logs/x", "--wrap", "true")
    cancelled = slurm.submit("--hold", "--wrap", "true")
    slurm.output("scancel", cancelled)
    for job in (full, unlogged):
        slurm.wait_for(job, "FAILED")
    assert f"there is no folder {tmp_path}/logs" in slurm.why(unlogged)["meaning"]
    assert "It was cancelled" in slurm.why(cancelled)["meaning"]
    assert "no record" in slurm.job("why", 99999).stderr
    rig.wait_until(lambda: "FAILED" in slurm.output("sacct", "-j", full))
    assert slurm.why(full)["diagnosis"]["cause"] == "disk-full"
    settings = slurm.variables["SLURM_CONF"]
    usual = settings.read_text()
    try:
        settings.write_text(f"{usual}MinJobAge=2\n")
        slurm.output("scontrol", "reconfigure")
        rig.wait_until(lambda: slurm.run("scontrol", "show", "job", full).returncode, rig.PATIENCE)
    finally:
        settings.write_text(usual)
        slurm.output("scontrol", "reconfigure")
    found = slurm.why(full)
    assert (found["state"], found["diagnosis"]["cause"]) == ("failed", "disk-full")


HANGING = """
import ctypes, torch, outboard
rank = outboard.init_distributed()[0]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
print("started", flush=True)
if rank == 2:
    ctypes.PyDLL(None).system(b"exec sleep 99")  # It holds the GIL.
model(torch.ones(2)).sum().backward()
"""


def test_a_hang_on_the_second_node_names_its_rank_and_who_waits(slurm):
    (slurm.folder / "hang.py").write_text(HANGING)
    job = slurm.submit("-N2", "--gpus=3", "--wrap", f"{LAUNCH} --quiet-seconds 0.5 hang.py")
    rig.wait_until(lambda: "in all_reduce" in slurm.log(job), rig.PATIENCE)
    said = f"Rank 2 on node02 is at {slurm.folder}/hang.py:7.\nRanks 0-1 wait for it in all_reduce."
    assert said in slurm.log(job), slurm.log(job)
    limit = f"slurmstepd: error: *** JOB {job} ON node01 CANCELLED AT 2026-01-02 DUE TO TIME LIMIT"
    found = slurm.run(*rig.OUTBOARD, "explain", input=slurm.log(job) + limit).stdout
    assert found.startswith("job-hung") and "Rank 2 on node02" in found, found
