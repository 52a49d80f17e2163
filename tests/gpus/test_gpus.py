import os
import subprocess
import sys

import psutil
import pytest

import rig
from mock_gpus import FULL, HANGS, uuid_of
from outboard.gpus import allocation, freeing, holders
from outboard.gpus.records import Gpu


@pytest.fixture
def sleeper():
    started = []

    def start(**options):
        started.append(psutil.Popen(["sleep", "300"], **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.wait()


def test_each_kind_of_bad_gpu_is_told_from_the_working_ones(machine):
    machine.has(
        *("", "ecc=2", "lost=1", f"used=16000\nproc pid={os.getpid()} mem=15900", "", ""),
        *("total=na util=na ecc=na", "mode=exclusive\nproc pid=4194303 mem=na"),
        contexts={4: HANGS, 5: FULL},
        cuda_order=[7, 6, 5, 4, 3, 1, 0],
    )
    code, found = machine.json("gpus", "--timeout", "3")
    assert (code, found["working"]) == (0, [0, 6])
    assert [gpu["cause"] for gpu in found["gpus"][1:6]] == [
        *("gpu-ecc-error", "gpu-fell-off-bus", "gpu-held-by-others"),
        *("gpu-unresponsive", "gpu-held-by-others"),
    ]
    assert found["gpus"][3]["holders"][0]["is_mine"] and found["gpus"][6]["free_bytes"] is None
    text = machine.run("gpus", "--no-probe", "--min-free", "100MiB").stdout
    assert (
        text.endswith("\nWORKING_GPUS=0,3,4,5,6\n")
        and "4194303 (not visible from here), n/a" in text
    )
    assert not [p for p in psutil.Process().children(True) if "ask_driver" in str(p.cmdline())]


@pytest.mark.parametrize(
    ("system", "variables", "cause"),
    [
        ("init=18", {}, "driver-library-mismatch"),
        ("init=4", {}, "cuda-init-failed"),
        ("", {"MOCK_CUDA_INIT": 802}, "fabric-manager-not-ready"),
        ("", {"MOCK_CUDA_INIT": 100}, "no-visible-gpu"),
    ],
)
def test_a_broken_driver_leaves_the_list_empty(machine, system, variables, cause):
    machine.has("", system=system)
    done = machine.run("gpus", **variables)
    assert done.returncode == 1 and cause in done.stdout and done.stdout.endswith("WORKING_GPUS=\n")


def test_a_mask_of_the_users_hides_nothing_and_a_schedulers_does(machine):
    machine.has("", "", "")
    assert machine.json("gpus", CUDA_VISIBLE_DEVICES=1)[1]["working"] == [0, 1, 2]
    assert machine.json("gpus", CUDA_VISIBLE_DEVICES=1, SLURM_JOB_ID=5)[1]["working"] == [1]


@pytest.mark.parametrize(
    ("variables", "indices"),
    [
        ({"SLURM_JOB_ID": "1"}, []),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "1,2", "CUDA_VISIBLE_DEVICES": "0"}, [1, 2]),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_GPUS": "4,5,6"}, [0, 1, 2]),
        ({"PBS_JOBID": "1"}, [0, 1, 2]),
        ({"PBS_JOBID": "1", "CUDA_VISIBLE_DEVICES": f"{uuid_of(2)}, GPU-1111"}, [2, 0]),
        ({"LSB_JOBID": "1", "CUDA_VISIBLE_DEVICES": "1,9,2"}, [1]),
    ],
)
def test_an_allocation(variables, indices):
    gpus = [Gpu(index, uuid_of(index)) for index in range(3)]
    assert [gpu.index for gpu in allocation.allocated(gpus, variables)] == indices


@pytest.mark.parametrize("size", ["lots", "-1", "4096", "1e9"])
def test_an_unclear_size_is_refused(machine, size):
    done = machine.run("gpus", f"--min-free={size}")
    assert done.returncode == 2 and "500MiB" in done.stderr


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="holders must then have a GPU open")
def test_free_mine_asks_and_ends_only_the_users_own_jobs(machine, sleeper):
    job, screen = sleeper(), sleeper()
    theirs = sleeper(user=65534) if os.getuid() == 0 else psutil.Process(1)
    machine.has(f"\nproc pid={job.pid}\nproc pid={theirs.pid}\nproc pid={screen.pid} type=graphics")
    for answer in ("", "n\n"):
        asked = machine.run("gpus", "--free-mine", input=answer).stderr
        assert f"process {job.pid} " in asked and f"process {theirs.pid} " not in asked
        assert not rig.is_gone(job)
    assert f"Ended: {job.pid}." in machine.run("gpus", "--free-mine", input="y\n").stderr
    assert rig.is_gone(job) and not rig.is_gone(theirs) and not rig.is_gone(screen)
    machine.has(f"used=16000\nproc pid={theirs.pid}")
    done = machine.run("gpus", "--free-mine", input="y\n")
    assert done.returncode == 1 and theirs.username() in done.stdout and not rig.is_gone(theirs)


@pytest.mark.slow
@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="holders must then have a GPU open")
@pytest.mark.parametrize(
    "job",
    [{"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, {"PBS_JOBID": "7"}, {"OUTBOARD_LEASE": "7"}, {}],
)
def test_free_mine_leaves_other_gpus_and_other_jobs_alone(machine, sleeper, job):
    left_over, elsewhere, on_both = sleeper(env=os.environ | job), sleeper(), sleeper()
    neighbour = sleeper(env=os.environ | dict.fromkeys(job, "8"))
    here, there = (left_over, on_both, neighbour), (elsewhere, on_both)
    machine.has(*("".join(f"\nproc pid={each.pid}" for each in some) for some in (here, there)))
    machine.variables["MOCK_CUDA"] = "1=0"
    done = machine.run(
        "gpus", "--free-mine", "--no-probe", input="y\n", CUDA_VISIBLE_DEVICES=0, **job
    )
    assert rig.is_gone(left_over) and rig.is_gone(neighbour) == (not job), done.stderr
    assert not any(map(rig.is_gone, there)) and "Left alone" in done.stderr


def test_a_process_with_a_holders_number_but_another_start_is_spared(sleeper):
    other = sleeper()
    stale = holders.Holder(other.pid, 0, "compute", started=other.create_time() - 60, is_mine=True)
    assert freeing.end([stale]) == [] and not rig.is_gone(other)


@pytest.mark.gpu
def test_a_real_gpu_works_and_names_its_holder(machine):
    source = "import torch; x = torch.ones(1 << 28).cuda(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        text = rig.output_of(rig.run([*rig.OUTBOARD, "gpus"]))
        holder.communicate(b"\n")
    assert "WORKING_GPUS=0" in text and "    process " in text


def test_a_mig_instance_means_the_gpu_that_holds_it(machine):
    machine.has("mig=1", "mig=1", "mig=1")
    job = {"PBS_JOBID": "7.pbs", "CUDA_VISIBLE_DEVICES": uuid_of(2).replace("GPU", "MIG")}
    assert machine.json("gpus", "--no-probe", **job)[1]["working"] == [2]


def test_a_gpu_whose_driver_asks_for_a_reset_does_not_work(machine):
    machine.has("recovery=1", "recovery=2", "")
    found = machine.json("gpus")[1]
    assert found["working"] == [2] and "asks for a reboot" in found["gpus"][1]["problem"]
