"""Written for CUDA, with no word of outboard. test_alias.py runs it under `outboard run`."""

import copy
import multiprocessing
import pickle
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda import amp
from torch.utils.checkpoint import checkpoint

from rig import assert_close, holds

CUDA = torch.device("cuda:0")
pytestmark = pytest.mark.filterwarnings("error:.*(CUDA|uncompiled)", "ignore::FutureWarning")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).pin_memory().cuda(0, non_blocking=True),
        lambda: torch.ones(2).double().to("cuda", torch.float32),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2, device="cuda"),
        lambda: torch.tensor([1.0, 1.0], device=CUDA),
        lambda: torch.as_tensor(torch.ones(2).numpy(), device="cuda"),
        lambda: torch.ones_like(torch.zeros(2), device="cuda"),
        lambda: torch.zeros(1).cuda().new_ones(2, device="cuda"),
        lambda: torch.linspace(1, 1, 2, device="cuda"),
        lambda: torch.randint(1, 2, (2,), device="cuda").float(),
        lambda: torch.eye(2, device="cuda").sum(0),
        lambda: torch.hann_window(2, device="cuda") * 0 + 1,
        lambda: torch.sparse_coo_tensor([[0, 1]], [1.0, 1.0], device="cuda")._values(),
        lambda: torch.ones(2).to_sparse().cuda().to_dense(),
        lambda: torch.cuda.FloatTensor([1, 1]),
        lambda: torch.cuda.FloatTensor(2).fill_(1),
        lambda: torch.ones(2).long().type(torch.cuda.FloatTensor),
        lambda: torch.ones(2).type(torch.zeros(1).cuda().type()),
        lambda: torch.ones(2).type_as(torch.zeros(1).cuda()),
        lambda: nn.LayerNorm(2, device="cuda").weight,
        lambda: nn.LayerNorm(2).cuda().weight,
        lambda: nn.LayerNorm(2, device="meta").to_empty(device="cuda").weight.detach().fill_(1),
        lambda: copy.deepcopy(torch.ones(2).cuda()),
        lambda: pickle.loads(pickle.dumps(torch.ones(2).cuda())),
    ],
)
def test_every_way_onto_the_gpu(make):
    x = make()
    assert x.is_cuda and x.device == CUDA and x.get_device() == 0 and holds(x, [1, 1])
    assert isinstance(x, torch.cuda.FloatTensor) and x.type() == "torch.cuda.FloatTensor"
    with pytest.raises(TypeError):
        x.detach().numpy()


def test_a_tensor_that_is_there_already_is_not_copied():
    x = nn.Parameter(torch.ones(2, device="cuda"))
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            same = [x.to("cuda"), x.cuda(), x.to(x.device, x.dtype), x.to(device=CUDA), x.to(0)]
            assert all(y is x for y in (*same, torch.as_tensor(x, device="cuda")))
    assert x.to("cuda", copy=True).data_ptr() != x.data_ptr()


def test_the_default_device():
    with torch.device("cuda"):
        assert nn.Linear(1, 1).weight.is_cuda and torch.get_default_device() == CUDA
    assert not torch.ones(1).is_cuda


def test_facts_about_the_gpu():
    properties = torch.cuda.get_device_properties("cuda")
    assert torch.cuda.is_available() and torch.cuda.is_initialized()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 1
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.version.cuda
    assert torch.cuda.get_device_name(0) == properties.name and torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_capability(CUDA) == (properties.major, properties.minor)
    assert 0 < torch.cuda.mem_get_info()[0] <= properties.total_memory
    assert torch.device(0) == CUDA
    torch.cuda.set_device("cuda:0")
    torch.accelerator.synchronize("cuda")
    for mistake in (lambda: torch.ones(1).to("cuda:1"), lambda: torch.cuda.set_device(1)):
        with pytest.raises(RuntimeError, match=r"invalid device ordinal.*--gpus"):
            mistake()


def test_memory_events_streams_and_ranges():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before = torch.cuda.memory_allocated()
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        torch.cuda.nvtx.range("fill"),
        torch.cuda.device(0),
    ):
        start.record()
        x = torch.ones(1024, device="cuda")
        end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) > 0 and torch.cuda.memory.memory_allocated() == before + x.nbytes
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_what_cannot_work_is_named():
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.MemPool does not work"):
        torch.cuda.MemPool()


@pytest.mark.parametrize(
    ("autocast", "scaler"),
    [(lambda: torch.autocast("cuda"), torch.amp.GradScaler), (amp.autocast, amp.GradScaler)],
)
def test_mixed_precision(autocast, scaler):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    model, scaler = nn.Linear(2, 2).cuda(), scaler(init_scale=4.0)
    optimizer, before = torch.optim.AdamW(model.parameters()), model.weight.clone()
    with autocast():
        y = model(torch.ones(2, 2).cuda())
        assert y.dtype == torch.float16 and Square.apply(y).dtype == torch.float32
        scaled = scaler.scale(y.sum())
    scaled.backward()
    assert holds(model.bias.grad, [8, 8])
    scaler.step(optimizer)
    scaler.update(torch.tensor(2.0).cuda())
    assert scaler.get_scale() == 2 and holds((model.weight != before).any(), True)


def test_generators_and_random_state():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert generator.device.type == "cuda" and type(generator) is torch.Generator
    torch.cuda.manual_seed_all(3)
    state = torch.cuda.get_rng_state_all()
    with torch.random.fork_rng():
        first = torch.rand(4, device="cuda")
    assert_close(first, torch.rand(4, device="cuda", generator=generator))
    assert_close(first, torch.rand(4, device="cuda"))
    torch.cuda.set_rng_state_all(state)
    assert_close(first, torch.rand(4, device="cuda"))
    x = torch.ones(64, device="cuda", requires_grad=True)
    out = checkpoint(F.dropout, x, use_reentrant=False)
    out.sum().backward()
    assert_close(x.grad, out)


@pytest.mark.parametrize(
    "where", [None, "cuda", CUDA, {"cuda:0": "cuda"}, lambda storage, tag: storage.cuda(0)]
)
def test_a_checkpoint_of_a_real_gpu_loads(where):
    saved = torch.load("saved-on-cuda.pt", map_location=where)
    saved["weight"].add_(1)
    assert saved["weight"].is_cuda and holds(saved["row"], [5, 6, 7, 8])
    draws = []
    for _ in range(2):
        torch.cuda.set_rng_state(saved["rng"].cpu())
        draws.append(torch.rand(3, device="cuda"))
    assert_close(*draws)


def test_a_checkpoint_is_saved_as_cudas():
    torch.save({"x": torch.ones(1).cuda(), "rng": torch.cuda.get_rng_state()}, "saved.pt")
    with zipfile.ZipFile("saved.pt") as archive:
        index = archive.read("saved/data.pkl")
    assert b"cuda:0" in index and b"rgpu" not in index and b"outboard" not in index


def test_data_parallel_with_one_gpu():
    model, x = nn.DataParallel(nn.Linear(2, 2)).cuda(), torch.ones(4, 2)
    assert model.device_ids == [0]
    assert_close(model(x), model.module(x.cuda()))


def test_the_profiler_has_gpu_times():
    x = torch.ones(64, 64, device="cuda")
    with torch.profiler.profile() as trace:
        x @ x
    assert {e.key: e.device_time_total for e in trace.key_averages()}["aten::mm"] > 0
    assert "aten::mm" in trace.key_averages().table(sort_by="cuda_time_total")


def test_compiled_code_may_name_cuda():
    def function(x):
        assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        with torch.autocast(x.device.type, dtype=torch.bfloat16):
            y = x.to("cuda") @ torch.ones(2, 2, device=x.device)
        return y + torch.arange(2, device="cuda") + torch.ones(2).cuda()

    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    result = torch.compile(function, fullgraph=True)(x)
    result.sum().backward()
    assert holds(result, [[3, 4]] * 2) and holds(x.grad, [[2, 2]] * 2)


def count(size):
    return len(torch.ones(size).cuda().tolist())


def test_child_processes_have_the_gpu_and_workers_can_load_for_it():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(count, (3,)) == 3
    loader = torch.utils.data.DataLoader(torch.ones(4), 2, num_workers=1, pin_memory=True)
    assert [x.is_pinned() and sum(x.cuda(non_blocking=True).tolist()) for x in loader] == [2, 2]
