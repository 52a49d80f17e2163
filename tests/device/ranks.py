"""What two ranks do under torchrun, with no word of outboard but its counts. Each part asserts."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import outboard
from outboard.device.session import stats

RANK, SIZE, LOCAL_RANK = outboard.init_distributed()


def ours(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


def collectives():
    assert dist.get_backend() == "nccl" and ours(0).device == torch.device("cuda", LOCAL_RANK)
    for op, expected in ((dist.ReduceOp.SUM, 3), (dist.ReduceOp.MAX, 2), (dist.ReduceOp.AVG, 1.5)):
        work = dist.all_reduce(x := ours(RANK + 1), op, async_op=True)
        assert work.wait() and work.get_future().wait()[0].item() == x.item() == expected
    dist.broadcast(x := ours(RANK), 1)
    dist.reduce(y := ours(RANK + 1), 0)
    assert x.item() == 1 and (RANK or y.item() == 3)
    dist.all_gather(parts := [ours(9), ours(9)], ours(RANK))
    dist.all_gather_into_tensor(whole := ours(9, 9), ours(RANK))
    assert torch.cat(parts).tolist() == whole.tolist() == [0, 1]
    dist.reduce_scatter_tensor(x := ours(9), ours(1, 2))
    dist.reduce_scatter(y := ours(9), [ours(1), ours(2)])
    assert x.item() == y.item() == 2 * RANK + 2
    dist.gather(ours(RANK), parts := [ours(9), ours(9)] if RANK else None, 1)
    dist.scatter(x := ours(9), parts and parts[::-1], 1)
    assert x.item() == 1 - RANK
    dist.all_to_all_single(
        x := ours(*[9] * (2 + 2 * RANK)), ours(*[RANK] * 3), [1 + RANK] * 2, [1, 2]
    )
    assert x.tolist() == [0] * (1 + RANK) + [1] * (1 + RANK)


def messages():
    other, first, second = 1 - RANK, ours(9), ours(9)
    receives = [dist.irecv(first, other), dist.irecv(second, other)]
    for value in (RANK, RANK + 2):
        dist.isend(sent := ours(value), other).wait()
        sent.zero_()
    for receive in reversed(receives):
        receive.wait()
    assert (first.item(), second.item()) == (other, other + 2)
    batch = [dist.P2POp(dist.irecv, first, other), dist.P2POp(dist.isend, second, other)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and first.item() == RANK + 2
    dist.send(ours(5), 1) if RANK == 0 else dist.recv(first, 0)
    assert RANK == 0 or first.item() == 5


def subgroups_and_objects():
    alone, on_cpu = dist.new_group([1]), dist.new_group(backend="gloo")
    if RANK == 1:
        dist.all_reduce(x := ours(4), group=alone)
        assert x.item() == 4
    dist.all_reduce(y := torch.ones(1), group=on_cpu)
    dist.all_gather_object(found := [None, None], {"rank": RANK, "tensor": ours(RANK)})
    assert y.item() == 2 and [each["tensor"].item() for each in found] == [0, 1]
    dist.barrier(device_ids=[LOCAL_RANK])


def train(model, rows, device):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = torch.randn(6, 8, 16).to(device)
    for step, batch in enumerate(batches):
        if step == 4:
            before = stats.read()
        model(batch[rows]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
        added = {
            name: stats.read()[name] - before[name] for name in ("waits", "bytes_out", "bytes_in")
        }
        assert added["waits"] == 1 and added["bytes_out"] + added["bytes_in"] < 2 * 25_000, added


def new_models(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 256), *middle, nn.ReLU(), nn.Linear(256, 255))
    whole = copy.deepcopy(model)
    train(whole, slice(None), "cpu")
    return model.cuda(), whole.state_dict()


def ddp():
    for middle in ((), (nn.BatchNorm1d(256),)):
        model, expected = new_models(*middle)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        wrapped = nn.parallel.DistributedDataParallel(model, device_ids=[LOCAL_RANK])
        train(wrapped, slice(RANK, None, 2), "cuda" if not middle else torch.device("cuda"))
        torch.testing.assert_close(model.cpu().state_dict(), expected)


def fsdp():
    model, expected = new_models()
    fully_shard(model[0], mesh=init_device_mesh("cuda", (SIZE,)))
    fully_shard(model)
    train(model, slice(RANK, None, 2), "cuda")
    checkpoint.save(get_model_state_dict(model), checkpoint_id="saved")
    state = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    checkpoint.load(state, checkpoint_id="saved")
    torch.testing.assert_close({name: v.full_tensor().cpu() for name, v in state.items()}, expected)


for name in sys.argv[1:]:
    globals()[name]()
    print(f"{name} passed\n", end="", flush=True)
dist.destroy_process_group()
