import concurrent.futures
import shlex
import sys

import pytest
import torch.distributed as dist

import rig
from outboard.cluster import launchers, launching
from outboard.cluster.rendezvous import master
from outboard.cluster.rendezvous.check_in import Arrival, CheckIn, judge
from outboard.errors import BadSetting, CannotMeet
from outboard.schedulers import allocations, sites

STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_NTASKS=16 "
    "SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=b[08-11] "
    "SLURM_JOB_NODELIST=a1,b[08-11]"
)


@pytest.fixture
def variables(tmp_path):
    (tmp_path / "nodes").write_text("dec1.example\ndec1.example\ndec2.example\ndec2.example\n")
    return lambda text: dict(
        word.split("=")
        for word in text.replace(
            "PBS", f"PBS_NODEFILE={tmp_path}/nodes", text.startswith("PBS")
        ).split()
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("none", 0, 1, 0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", ("none", 0, 1, 0, 1)),
        (f"{STEP} SLURM_STEP_ID=4294967290", ("none", 0, 1, 0, 1)),
        (f"{STEP} SLURM_STEP_ID=-6", ("none", 0, 1, 0, 1)),
        (f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=9", ("none", 0, 1, 0, 1)),
        (f"{STEP} PMI_RANK=6 PMI_SIZE=7 PALS_RANKID=6", ("srun", 6, 7, 0, 1)),
        (f"{STEP} RANK=3 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", ("torchrun", 3, 8, 1, 2)),
        (
            f"{STEP} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            ("hydra", 3, 4, 1, 2),
        ),
        ("PMI_ID=3 MPI_LOCALRANKID=1 WORLD_SIZE=4", ("hydra", 3, 4, 1, None)),
        (
            f"{STEP} OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0",
            ("openmpi", 2, 4, 0, None),
        ),
        (
            "MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=0",
            ("mvapich", 2, 4, 0, None),
        ),
        (
            "JSM_NAMESPACE_RANK=2 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=2",
            ("jsrun", 2, 4, 2, None),
        ),
        (
            "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=0 PMI_RANK=2 PALS_RANKID=2",
            ("flux", 2, 4, 0, None),
        ),
        (
            "PBS PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 LOCAL_RANK=0",
            ("pals", 5, 8, 1, 4),
        ),
        ("PMI_RANK=5 PMI_LOCAL_RANK=1 PMI_SIZE=6", ("pals", 5, 6, 1, None)),
        (f"{STEP} RANK=0 WORLD_SIZE=1 OUTBOARD_LAUNCHER=srun", ("srun", 6, 7, 0, 1)),
    ],
)
def test_the_innermost_launcher_gives_all_the_numbers(variables, text, expected):
    place = launchers.find_place(variables(text))
    assert (
        place.launcher.name,
        place.rank,
        place.size,
        place.local_rank,
        place.local_size,
    ) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK is 'one'"),
        ("RANK=2 WORLD_SIZE=2", "count from 0"),
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0", "export WORLD_SIZE"),
        ("OUTBOARD_LAUNCHER=mpi", "one of torchrun"),
    ],
)
def test_variables_that_make_no_sense_are_named(variables, text, words):
    with pytest.raises((BadSetting, CannotMeet), match=words):
        launchers.find_place(variables(text))


def test_host_lists():
    assert allocations.expand_hosts("a[08-10,15],b[1-2]n[3-4],c") == (
        *("a08", "a09", "a10", "a15"),
        *("b1n3", "b1n4", "b2n3", "b2n4", "c"),
    )
    for text in ("a[1-", "a[x]", "a[1-999999999]"):
        with pytest.raises(BadSetting):
            allocations.expand_hosts(text)


def test_lsfs_first_host_only_launches_under_jsrun(tmp_path):
    (tmp_path / "ranks").write_text("a\nb\n")
    job = {"LSB_DJOB_RANKFILE": str(tmp_path / "ranks")}
    assert allocations.find_allocation(job).hosts == ("a", "b")
    assert allocations.find_allocation(job | {"JSM_NAMESPACE_RANK": "0"}).hosts == ("b",)


def test_ranks_that_disagree_on_the_backend_fail_at_once():
    verdict = judge([Arrival("a", 1, "", "x", "nccl"), Arrival("b", 1, "", None, "gloo")])
    assert "rank 0 on a has nccl, and rank 1 on b has gloo" in verdict.problem


def test_the_masters_address(variables):
    def address(text, site=None):
        return master.master_address(launchers.find_place(variables(text)), variables(text), site)

    pals, fast = (
        "PBS PALS_RANKID=0 PALS_LOCAL_SIZE=2",
        sites.Site(1, "pbs", master_host="{host}-ib"),
    )
    assert (address(pals), address(pals, fast), address(f"{pals} MASTER_ADDR=mine")) == (
        "dec1.example",
        "dec1-ib",
        "mine",
    )
    assert address(STEP, fast) == "b08-ib" and address(f"{pals} WORLD_SIZE=2") == "127.0.0.1"


@pytest.mark.parametrize(
    ("text", "version", "start"),
    [
        (
            "SLURM_JOB_NODELIST=n[1-3] SLURM_GPUS_ON_NODE=2 SLURM_NTASKS=3 SLURM_CPUS_PER_TASK=8 "
            "MASTER_ADDR=n1",
            "",
            "srun --nodes=2 --ntasks=4 --ntasks-per-node=2 --kill-on-bad-exit=1 --nodelist=n1,n2 "
            "--cpus-per-task=4",
        ),
        (
            "PBS NCAR_HOST=derecho",
            "mpiexec version 1.2.12 revision abc",
            "mpiexec -n 4 --ppn 2 --cpu-bind depth -d 32",
        ),
        ("PBS", "HYDRA build details", "mpiexec -n 4 -ppn 2 -hosts dec1.example,dec2.example"),
        (
            "PBS",
            "mpiexec (OpenRTE) 4.1.4",
            "mpiexec -n 4 --host dec1.example:2,dec2.example:2 --bind-to none -x OUTBOARD_RUN_ID "
            "-x WORLD_SIZE -x MASTER_ADDR -x PATH -x OUTBOARD_WATCH -x OUTBOARD_WATCH_RANKS "
            "-x PYTHONPATH",
        ),
    ],
)
def test_the_launch_line(variables, tmp_path, text, version, start):
    (tmp_path / "mpiexec").write_text(f"#!/bin/sh\necho '{version}'")
    (tmp_path / "mpiexec").chmod(0o755)
    planned = launching.plan(["a b.py", "$x"], 2, 2, variables(f"{text} PATH={tmp_path}"))
    assert (
        shlex.join(planned.command).removeprefix(f"{tmp_path}/")
        == f"{start} {sys.executable} 'a b.py' '$x'"
    )
    assert planned.variables["WORLD_SIZE"] == "4"


class Counted:
    def __init__(self, store):
        self.store, self.requests = store, 0

    def __getattr__(self, name):
        self.requests += name != "check"  # Looking for the verdict depends on time, not on size.
        return getattr(self.store, name)


def check_in(places, seconds=20):
    """A place is a rank, its world size and its GPU. Return each one's requests, or error."""
    shared = dist.HashStore()

    def one(number):
        (rank, size, gpu), store = places[number], Counted(shared)
        try:
            CheckIn(store, rank, size, "a:1", ("a", "b"), seconds).run(
                Arrival("a", number, "", gpu)
            )
        except CannotMeet as error:
            return str(error)
        return store.requests

    with concurrent.futures.ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(one, range(len(places))))


def test_only_rank_0_does_work_that_grows_with_the_job():
    few, many = (
        set(check_in([(rank, size, None) for rank in range(size)])[1:]) for size in (4, 40)
    )
    assert few == many == {5}


@pytest.mark.parametrize(
    ("places", "seconds", "words"),
    [
        ([(0, 3, None), (1, 3, None), (1, 3, None)], 20, "Two processes claim rank 1"),
        ([(0, 2, None), (1, 3, None)], 20, "disagree on the world size"),
        ([(0, 2, "x"), (1, 2, "x")], 20, "Ranks 0 and 1 use the same GPU"),
        (
            [(0, 8, None), (2, 8, None)],
            0.3,
            "Ranks 1, 3-7 of 8 did not arrive in 0.3 s; no rank came from b",
        ),
    ],
)
def test_every_rank_hears_what_is_wrong(places, seconds, words):
    assert all(words in said for said in check_in(places, seconds))


def test_a_lone_process_gets_a_group_the_sites_variables_and_a_word_on_its_job(tmp_path):
    source = """
        import os, sys, outboard
        assert "torch" not in sys.modules
        import torch
        from outboard.cluster import launchers, start
        first = outboard.init_distributed()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        torch.distributed.destroy_process_group()
        print(first == outboard.init_distributed() == outboard.init_distributed() == (0, 1, 0))
        for name in ("NCCL_SOCKET_IFNAME", "NCCL_CROSS_NIC", "NCCL_NET", "WORLD_SIZE"):
            print(os.environ.get(name))
        torch.cuda.is_available, torch.cuda.set_device = lambda: True, lambda _: None
        for gpus, call in [
            (1, lambda: start._choose_gpu(launchers.Place(local_size=4), 3, False)),
            (2, lambda: start._choose_gpu(launchers.Place(local_size=4), 0, False)),
            (4, lambda: outboard.init_distributed(expect_world_size=8)),
        ]:
            torch.cuda.device_count = lambda: gpus
            try:
                print(call())
            except outboard.OutboardError as error:
                print(error)
    """
    (tmp_path / "nodes").write_text("a\nb\n")
    done = rig.python(
        source,
        NCAR_HOST="derecho",
        NCCL_CROSS_NIC=0,
        PBS_NODEFILE=tmp_path / "nodes",
        CUDA_VISIBLE_DEVICES="",
    )
    assert rig.output_of(done).startswith(
        "True\nhsn\n0\nNone\n1\n0\nThere are 4 ranks on this node, but only 2"
    )
    assert "outboard launch --nodes 2 --gpus-per-node 4" in done.stdout
    assert done.stderr.count("without mpiexec") == 1 and "kept your NCCL_CROSS_NIC=0" in done.stderr
