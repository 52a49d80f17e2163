import contextlib
import itertools
import json
import os
import sys

import pytest
import torch

import network
import rig
import sshd

pytestmark = pytest.mark.slow

EXAMPLE = rig.ROOT / "examples/train_distributed.py"
SUM = """
import os, sys, torch, outboard
rank, size, local = outboard.init_distributed(timeout=float(os.environ.get("SECONDS_TO_MEET", 100)))
total = torch.tensor(float(os.environ.get("ADD", 1)))
torch.distributed.all_reduce(total)
assert (os.environ["RANK"], os.environ["LOCAL_RANK"]) == (str(rank), str(local))
sys.stdout.write(f"{rank}/{size}/{local}/{total.item():g}{sys.argv[1:] or ''}\\n")
torch.distributed.destroy_process_group()
"""
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def script(tmp_path):
    (tmp_path / "sum.py").write_text(SUM)
    return tmp_path / "sum.py"


def lines_of(process):
    output, errors = process.communicate(timeout=rig.PATIENCE)
    assert process.returncode == 0, errors
    return sorted(output.splitlines())


def test_open_mpi_and_two_mpich_jobs_at_once(node, script):
    network.needs("mpiexec.openmpi", "mpiexec.mpich")
    launchers = (
        ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe"],
        ["mpiexec.mpich"],
        ["mpiexec.mpich", "-launcher", "fork", "-hosts", "localhost:1,127.0.0.2:1"],
    )
    jobs = [
        node.start(*start, "-n", 2, sys.executable, script, ADD=n, **ON_CPU)
        for n, start in enumerate(launchers, 1)
    ]
    assert list(map(lines_of, jobs)) == [
        ["0/2/0/2", "1/2/1/2"],
        ["0/2/0/4", "1/2/1/4"],
        ["0/2/0/6", "1/2/0/6"],
    ]


def test_two_ranks_train_as_one_with_twice_the_batch(node, tmp_path):
    def weights(start, *flags):
        file = tmp_path / "gpt.pt"
        rig.output_of(
            node.run(*start, EXAMPLE, "--steps", 3, "--checkpoint", file, *flags, **ON_CPU)
        )
        return torch.load(file)["model"]

    alone, launch = (
        weights([sys.executable], "--batch", 8),
        [*rig.OUTBOARD, "launch", "--gpus-per-node", 2],
    )
    for flags in (
        ["--batch", 2, "--accumulate", 2],
        ["--batch", 4, "--strategy", "fsdp", "--checkpoint-activations"],
    ):
        torch.testing.assert_close(weights(launch, *flags), alone, atol=2e-5, rtol=0)
    rough = weights([sys.executable], "--batch", 8, "--mixed-precision")
    assert 0 < (rough["positions"] - alone["positions"]).abs().mean() < 1e-3


LAGGING_WORKERS = """
import os, torch, outboard, torch.distributed as dist
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
def train():
    outboard.init_distributed()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.destroy_process_group()
train()
print("ended")
"""


def test_a_rank_ends_although_gloo_is_still_freeing_its_tensors():
    assert rig.output_of(rig.python(LAGGING_WORKERS, **ON_CPU)) == "ended"


def test_two_nodes_meet_past_a_busy_port_and_a_missing_rank_is_named(pair, script):
    def rank(number, size, **more):
        variables = {
            "PALS_RANKID": number,
            "PALS_LOCAL_RANKID": 0,
            "PALS_APID": size,
            "WORLD_SIZE": size,
            "PBS_NODEFILE": script.with_name("nodes"),
        }
        return pair[number].start(sys.executable, script, **variables, **ON_CPU, **more)

    script.with_name("nodes").write_text("alpha\nbeta\ngamma\n")
    squat = (
        "from outboard.cluster.rendezvous.master import *; "
        "s = listen('', candidates(key_of('2 '))[0]); "
        "print(flush=True); time.sleep(99)"
    )
    with pair[0].start(sys.executable, "-c", squat) as squatter:
        assert squatter.stdout.readline()
        whole = [rank(0, 2), rank(1, 2)]
        assert list(map(lines_of, whole)) == [["0/2/0/2"], ["1/2/0/2"]]
        squatter.kill()
    short, lost = [rank(0, 3, SECONDS_TO_MEET=5), rank(1, 3)], rank(1, 4, SECONDS_TO_MEET=1)
    for process in short:
        assert (
            "Rank 2 of 3 did not arrive in 5 s; no rank came from gamma. They were expected at "
            "alpha:" in process.communicate()[1]
        )
    said = lost.communicate()[1]
    assert "Rank 0 was not found in 1 s. beta tried alpha, ports 2" in said
    assert rig.run([*rig.OUTBOARD, "explain"], input=said).stdout.startswith("rendezvous-timeout")


def test_doctor_finds_each_nodes_own_interface_under_torchrun(pair):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=192.0.2.1",
        "--no-python",
    ]
    doctor = [*rig.OUTBOARD, "doctor", "--distributed", "--json"]
    ranks = [
        node.start(*torchrun, f"--node-rank={n}", *doctor, GLOO_SOCKET_IFNAME="dead0")
        for n, node in enumerate(pair)
    ]
    verdict = json.loads(ranks[0].communicate(timeout=rig.PATIENCE)[0])
    ranks[1].communicate()
    checks = {check["name"]: check for check in verdict["checks"]}
    assert (
        verdict["cause"] == "nccl-bad-interface" and "GB/s" in checks["gloo all-reduce"]["detail"]
    )
    assert [line.split()[1:6] for line in verdict["remedies"]] == [
        ["GLOO_SOCKET_IFNAME=eth0", "NCCL_SOCKET_IFNAME=eth0", "#", "On", "alpha;"],
        ["GLOO_SOCKET_IFNAME=ib0", "NCCL_SOCKET_IFNAME=ib0", "#", "On", "beta;"],
    ]


def test_doctor_names_blocked_ports_over_ssh(pair, tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = []
        for name, node in zip(("alpha", "beta"), pair, strict=True):
            (tmp_path / name).mkdir()
            hosts.append(
                stack.enter_context(
                    sshd.hosting(tmp_path / name, "ListenAddress 0.0.0.0:22", enter=node.enter)
                )
            )
        (tmp_path / "known").write_text(
            "".join(f"{h.folder.name} {(h.folder / 'host.pub').read_text()}" for h in hosts)
        )
        options = [
            f"UserKnownHostsFile={tmp_path}/known",
            *(f"IdentityFile={h.folder}/id" for h in hosts),
            *hosts[0].options,
        ]
        # The kernel's routing rules block a port as a firewall would, and need no module.
        pair[1].shell("ip rule add pref 1 ipproto tcp sport 22 lookup main")
        for ports in ("29500", "32768-60999"):
            pair[1].shell(f"ip rule add pref 2 ipproto tcp dport {ports} blackhole")
        done = pair[0].run(
            *rig.OUTBOARD,
            "doctor",
            "--hosts",
            "alpha,beta",
            *(f"--ssh-option={o}" for o in options),
        )
    assert done.returncode == 1 and "beta cannot reach port 29500 of alpha" in done.stdout, (
        done.stdout + done.stderr
    )
    assert (
        "-s 192.0.2.0/24 --dport 29500" in done.stdout and "FAILED   ephemeral ports" in done.stdout
    )
    assert "skipped  gloo all-reduce" in done.stdout


@pytest.mark.parametrize("mpiexec", ["mpiexec.openmpi", "mpiexec.mpich"])
def test_mpi_takes_none_of_a_programs_words_for_its_own(node, mpiexec, tmp_path):
    network.needs(mpiexec)
    (tmp_path / "mpiexec").write_text(f'#!/bin/sh\nexec {mpiexec} "$@"')
    (tmp_path / "mpiexec").chmod(0o755)
    (tmp_path / "nodes").write_text("localhost\n127.0.0.1\n")
    # MPICH's launcher dies if rank 0 has gone before it can pass on the end of the input.
    show = '[ "$PMI_RANK" != 0 ] || cat; printf "%s|" "$@"'
    odd = [":", "--mca", "a", "b", "", "-n", "2", "{{id}} '", "--"]
    done = node.run(
        *(*rig.OUTBOARD, "launch", "sh", "-c", show, "sh", *odd),
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        PBS_JOBID="1.pbs",
        PBS_NODEFILE=tmp_path / "nodes",
        HYDRA_LAUNCHER="fork",
        OMPI_ALLOW_RUN_AS_ROOT=1,
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1,
        **ON_CPU,
    )
    assert rig.output_of(done).split("|")[:-1] == 2 * odd


def test_each_node_keeps_its_own_gpus_under_pbs(node, tmp_path):
    network.needs("mpiexec.mpich")
    # It stands in for PBS's hook on the second node. A rank on the first has no such hook.
    hook = '[ "$PMI_RANK" = 1 ] && export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-GPU-b}'
    (tmp_path / "hook").write_text(f'#!/bin/sh\n{hook}\nexec "$@"')
    (tmp_path / "mpiexec").write_text(
        '#!/bin/sh\n[ "$1" = --version ] || exec mpiexec.mpich -launcher fork '
        f'"$1" "$2" "$3" "$4" "$5" "$6" {tmp_path}/hook "$7" "$8" "$9"'
    )
    for name in ("hook", "mpiexec"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "nodes").write_text("localhost\n127.0.0.2\n")
    done = node.run(
        *(*rig.OUTBOARD, "launch", "sh", "-c", "sleep 1; echo $PMI_RANK=$CUDA_VISIBLE_DEVICES"),
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        PBS_NODEFILE=tmp_path / "nodes",
        CUDA_VISIBLE_DEVICES="GPU-a",
    )
    assert sorted(rig.output_of(done).split()) == ["0=GPU-a", "1=GPU-b"]


STEPPING = """
import sys, time, torch, outboard, torch.distributed as dist
rank = outboard.init_distributed()[0]
print("started", flush=True)
for _ in range(100):
    time.sleep(0.05 * rank)
    dist.all_reduce(torch.ones(1))
print("stepped", flush=True)
time.sleep(99) if rank else dist.barrier()
"""


def test_a_watch_around_launch_tells_a_hang_from_quiet_work(node, tmp_path):
    (script := tmp_path / "train.py").write_text(STEPPING)
    watch = [*rig.OUTBOARD, "watch", "--quiet-seconds=1", "--", *rig.OUTBOARD, "launch"]
    merged = ("sh", "-c", 'exec "$@" 2>&1', "sh")
    with node.start(*merged, *watch, "--gpus-per-node=2", script, **ON_CPU) as job:
        lines = list(itertools.takewhile(lambda line: "in barrier" not in line, job.stdout))
        job.terminate()
    working, _, rest = "".join(lines).rpartition("started")[2].partition("stepped")
    # A slow import is quiet too, and the end of that is told a moment after the first line.
    working = working.replace("outboard: The job is printing again.", "")
    assert not working.strip() and rest.endswith(f"Rank 1 on solo is at {script}:9.\n"), lines


def test_a_failed_launch_ends_with_the_verdict(node, tmp_path):
    (tmp_path / "full.py").write_text("raise OSError(28, 'No space left on ' + 'device')")
    done = node.run(*rig.OUTBOARD, "launch", tmp_path / "full.py")
    assert done.returncode == 1 and "\ndisk-full: " in done.stderr.rpartition("outboard: ")[2]


TRAIN = """
import os, sys, time, torch, outboard
rank = outboard.init_distributed()[0]
class Data(list):
    def __getitem__(self, _):
        time.sleep(0.1 if sys.argv[1] == "loader" else 0)
        return torch.ones(8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(Data(range(int(sys.argv[2])))):
    time.sleep(0.1 if rank == 1 else 0)
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("slow", "steps", "ranks", "expected"),
    [("loader", 6, 1, ["input-bound", None]), ("rank", 10, 2, ["slow-rank", 1])],
)
def test_profile_names_what_is_slow(node, machine, tmp_path, slow, steps, ranks, expected):
    (tmp_path / "train.py").write_text(TRAIN)
    machine.has("util=40 used=1024")
    start = [*rig.OUTBOARD, "launch", "--gpus-per-node=2"] if ranks == 2 else [sys.executable]
    variables = machine.variables | ON_CPU
    done = node.run(
        *rig.OUTBOARD,
        "profile",
        "--json",
        "--trace",
        tmp_path / "t.json",
        "--",
        *start,
        tmp_path / "train.py",
        slow,
        steps,
        **variables,
    )
    found = json.loads(rig.output_of(done))
    assert [found["cause"], found["slow_rank"]] == expected and len(found["ranks"]) == ranks
    assert found["ranks"][0]["steps"] == min(steps - 3, 5) and sum(
        found["ranks"][0]["shares"].values()
    ) == pytest.approx(1)
    assert found["gpus"] == [{"index": 0, "mean_utilization": 40, "peak_used_bytes": 1 << 30}]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event.get("name") == "outboard step"}) == ranks


@pytest.mark.gpu
def test_the_example_trains_on_the_gpus_and_can_be_profiled(tmp_path):
    command = [
        *rig.OUTBOARD,
        "profile",
        "--json",
        "--",
        *rig.OUTBOARD,
        "launch",
        EXAMPLE,
        "--steps",
        20,
    ]
    found = json.loads(rig.output_of(rig.run(command, cwd=tmp_path)))
    assert all(
        rank["shares"]["compute"] > 0 and rank["shares"]["copies"] > 0 for rank in found["ranks"]
    )
