"""Ranks' sessions form a real group on the server, and hear of it when one of them goes."""

import contextlib
import os
import re
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import rig
from proxy import Proxy

pytestmark = pytest.mark.slow
PARTS = ("collectives", "messages", "subgroups_and_objects", "ddp", "fsdp")
several = pytest.mark.skipif(rig.DEVICE == "stand-in", reason="NCCL needs a real GPU")
# For the stand-in, under which NCCL cannot start. Gloo moves CUDA tensors by copies, which work.
GLOO_AS_NCCL = """
import os, torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
def make(store, rank, size, options):
    return dist.ProcessGroupGloo(store, rank, size, options._timeout)
make.Options, dist.ProcessGroupNCCL = dist.ProcessGroupNCCL.Options, make
pass"""


def run(server, *command, cwd=None):
    prefix = [*rig.OUTBOARD, "run", "--server", server.address, "--gpus", rig.device_count(), "--"]
    return rig.run([*prefix, sys.executable, *command], cwd=cwd, GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(scope="module")
def two_ranks(server, tmp_path_factory):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    folder = tmp_path_factory.mktemp("ranks")
    return run(server, *launch, Path(__file__).with_name("ranks.py"), *PARTS, cwd=folder)


@several
@pytest.mark.two_devices
@pytest.mark.parametrize("part", PARTS)
def test_two_ranks_under_torchrun(two_ranks, part):
    assert two_ranks.stdout.count(f"{part} passed") == 2, two_ranks.stderr
    assert part != PARTS[-1] or two_ranks.returncode == 0, two_ranks.stderr


@several
def test_one_rank_with_each_backend(server):
    source = """if 1:
        import torch, torch.distributed as dist
        for backend in ("nccl", "gloo", None, "cpu:gloo,cuda:nccl"):
            how = {"store": dist.HashStore(), "device_id": 0 if backend == "nccl" else None}
            dist.init_process_group(backend, rank=0, world_size=1, **how)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), [0])
            model(torch.ones(3, 2, device="cuda")).sum().backward()
            dist.barrier()
            print(model.module.bias.grad.item())
            dist.destroy_process_group()
    """
    printed = rig.output_of(run(server, "-c", source)).split()
    assert printed == ["3.0"] * 4


def test_a_group_of_cpu_tensors_needs_no_server():
    source = """
        import torch, rgpu, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1)), dist.barrier(), dist.destroy_process_group()
    """
    rig.output_of(rig.python(source, RGPU_OPSERVER="unix:/nowhere", GLOO_SOCKET_IFNAME="lo"))


RANK = """
    import os, sys, torch, rgpu, torch.distributed as dist
    rank, size = int(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(sys.argv[3], -1)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)
    torch.rgpu.set_device(rank)
    def total(x=None):
        dist.all_reduce(x := torch.ones(1).to("rgpu") if x is None else x)
        return x.item()
    def failing():
        return torch.ones(1, device="rgpu")[torch.ones(1, device="rgpu").long() * 9]
    for line in sys.stdin:
        try:
            print(eval(line), flush=True)
        except RuntimeError as error:
            print(type(error).__name__, *str(error).split(), flush=True)
"""


class Rank(psutil.Popen):
    def type(self, line):
        print(line, file=self.stdin, flush=True)

    def read(self):
        return self.stdout.readline().strip()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*addresses):
            ranks = []
            for rank, address in enumerate(addresses):
                arguments = [str(rank), str(len(addresses)), str(tmp_path / "store")]
                command = [sys.executable, "-c", textwrap.dedent(RANK), *arguments]
                variables = rig.environment(RGPU_OPSERVER=address, GLOO_SOCKET_IFNAME="lo")
                process = Rank(command, stdin=-1, stdout=-1, text=True, env=variables)
                ranks.append(stack.enter_context(process))
            return ranks

        yield start


def totals(ranks):
    for rank in ranks:
        rank.type("total()")
    return [rank.read() for rank in ranks]


@several
@pytest.mark.parametrize(
    ("has_joined", "fault", "words"),
    [
        (False, "os.abort()", "its program has ended"),
        (True, "os.abort()", "its program has ended"),
        (True, "dist.destroy_process_group()", "it has destroyed its process group"),
        pytest.param(
            True, "total(failing())", "aten::index.Tensor failed", marks=pytest.mark.cpu_server
        ),
    ],
)
def test_a_rank_that_goes_is_named(server, start, has_joined, fault, words):
    first, second = ranks = start(server.address, server.address)
    assert not has_joined or totals(ranks) == ["2.0", "2.0"]
    first.type("total()")
    second.type(fault)
    assert f"rank 1 has left the group: {words}" in first.read()
    if "failing" in fault:  # Its next collective must not pass for the one that it skipped.
        assert "index" in second.read() and all("broken" in each for each in totals(ranks))


@several
def test_a_short_cut_loses_nothing_and_a_long_one_is_named(start):
    options = ("--devices", "2") if rig.DEVICE == "cpu" else ()
    with rig.serving(*options, RGPU_SESSION_GRACE=3) as server, Proxy(server.port) as proxy:
        first, second = ranks = start(server.address, proxy.address)
        assert totals(ranks) == ["2.0", "2.0"]
        sockets = [each for s in server.sessions() for each in s.net_connections("tcp")]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        files = [file.path for s in server.sessions() for file in s.open_files()]
        (folder,) = {Path(path).parent for path in files if "outboard-group" in path}
        assert folder.stat().st_mode & 0o077 == 0 and folder.stat().st_uid == os.getuid()
        proxy.cut()
        assert totals(ranks) == ["2.0", "2.0"]
        proxy.server_port = None
        proxy.cut()
        first.type("total()")
        assert "rank 1 has left the group: its session on the server has ended" in first.read()
        proxy.server_port = server.port
        second.type("total()")
        assert "could not be parked: it is in a process group" in second.read()
        rig.wait_until(lambda: not folder.exists())


@several
def test_a_group_of_one_rank_is_parked(start):
    with rig.serving() as server:
        ranks = start(server.address)
        assert totals(ranks) == ["1.0"]
        rig.park(server)
        assert totals(ranks) == ["1.0"]


@pytest.mark.stand_in
def test_on_a_gpu_a_collective_that_cannot_end_ends_its_session(start):
    with rig.serving(command=rig.command_of(GLOO_AS_NCCL)) as server:
        first, second = ranks = start(server.address, server.address)
        assert totals(ranks) == ["2.0", "2.0"]
        first.type("total()")
        second.type("os.abort()")
        assert re.match("SessionLost .* rank 1 has left the group", first.read())


SPAWNING = """
import sys, torch, torch.distributed as dist
def work(rank, store):
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(x := torch.full((1,), rank + 1.0, device=rank))
    if rank == 0:
        print(x.item())
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, sys.argv[1:], 2)
"""


@several
@pytest.mark.two_devices
def test_spawned_ranks_need_not_wait_or_destroy_their_group(server, tmp_path):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    assert rig.output_of(run(server, script, tmp_path / "store")) == "3.0"
