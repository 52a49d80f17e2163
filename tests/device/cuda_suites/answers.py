"""Whoever asks gets CUDA's answer, and every name in torch.cuda works or says that it cannot.

Written for CUDA. test_alias.py runs it under `outboard run`.
"""

import concurrent.futures
import inspect
import io
import pickle
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_map_only

import outboard
import rig

pytestmark = pytest.mark.filterwarnings("ignore")
QUESTIONS = "torch.cuda.is_available(), x.device.type, x.is_cuda"


@pytest.mark.parametrize(
    "file", ["<timed exec>", "<magic-timeit>", "<cell 3>", "<ast>", "", "a.py"]
)
def test_code_from_anywhere_sees_cuda(file):
    names = {"torch": torch, "x": torch.ones(1, device="cuda")}
    assert eval(compile(QUESTIONS, file, "eval"), names) == (True, "cuda", True)


def ask(x: torch.Tensor) -> tuple[bool, str, bool, str]:
    return x.is_cuda, x.device.type, x.device == torch.device("cuda:0"), str(x.device)


class Asker:
    def __init__(self):
        pass

    def ask(self, x: torch.Tensor) -> bool:
        return x.is_cuda


class Asking(torch.nn.Module):
    def forward(self, x):
        return ask(x), Asker().ask(x), x.is_cuda


def saved_and_loaded(script):
    return torch.jit.load(io.BytesIO(script.save_to_buffer()))


@pytest.mark.parametrize("then", [lambda script: script, saved_and_loaded, torch.jit.freeze])
def test_torchscript_sees_cuda(then):
    script, x = then(torch.jit.script(Asking().eval())), torch.ones(1, device="cuda")
    for _ in range(4):  # It is optimized after a few calls.
        assert script(x) == ((True, "cuda", True, "cuda:0"), True, True)
    assert script(x.cpu()) == ((False, "cpu", False, "cpu"), False, False)


def test_what_fx_traced_sees_cuda():
    traced = torch.fx.symbolic_trace(lambda x: (x.is_cuda, x.device.type))
    assert traced(torch.ones(1, device="cuda")) == (True, "cuda")


def test_whatever_holds_a_tensor_says_cuda():
    x = torch.ones(2, 3, device="cuda")
    storages = (
        *(x.untyped_storage(), x.storage(), torch.UntypedStorage(4, device="cuda")),
        *(torch.cuda.FloatStorage(2), torch.UntypedStorage(4).cuda(), torch.FloatStorage(2).cuda()),
    )
    assert all(each.is_cuda for each in (*storages, torch.nn.utils.rnn.pack_sequence([x])))
    others = torch.Stream("cuda"), torch.cuda.Stream(), torch.Generator("cuda")
    assert {each.device for each in (*storages, *others)} == {x.device}
    assert torch.Event("cuda").device.type == "cuda"


def test_the_default_tensor_type_holds_everywhere():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            made = [torch.Tensor([1, 2]), torch.Tensor(2, 3), pool.submit(torch.ones, 2).result()]
        made += [torch.Tensor(), torch.Tensor(made[0])]
        assert {(x.device.type, x.dtype) for x in made} == {("cuda", torch.float64)}
        assert made[0].tolist() == [1, 2] and torch.FloatTensor(2).is_cpu
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.Tensor([1]).is_cpu and torch.ones(1).is_cpu


def test_asarray_does_not_copy_what_is_there():
    x = torch.ones(2, device="cuda")
    assert torch.asarray(x, device=x.device, copy=False).data_ptr() == x.data_ptr()
    with torch.device("cuda"):
        assert torch.asarray([1]).is_cuda and torch.asarray(x, copy=False).is_cuda


def test_a_wrapper_subclass_gets_its_gradient():
    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return op(*tree_map_only(Packed, lambda t: t.codes.float(), args), **(kwargs or {}))

    weight = torch.Tensor._make_wrapper_subclass(Packed, (3,), device="cuda", requires_grad=True)
    weight.codes = torch.arange(3, device="cuda")
    (weight * 2).sum().backward()
    assert weight.is_cuda and rig.holds(weight.grad, [2, 2, 2])


def test_dynamo_has_no_warning_about_us():
    def step(x, optimizer):
        with torch.autocast("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
            y = torch.ones(2, device="cuda").to("cuda").cuda() * x.type(torch.cuda.FloatTensor)
        y.sum().backward()
        optimizer.step()
        torch.cuda.Event().record()
        assert torch.accelerator.current_accelerator().type == "cuda"
        torch.cuda.synchronize()
        torch.cuda.manual_seed(torch.cuda.current_device() + torch.cuda.device_count())
        return y + torch.cuda.is_available() + torch.cuda.get_device_capability()[0]

    x = torch.ones(2, device="cuda", requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as warned:
        torch.compile(step, backend="aot_eager")(x, torch.optim.SGD([x]))
    assert not [str(w.message) for w in warned if re.search("outboard|rgpu", str(w.message))]


ARGUMENTS = {
    "can_device_access_peer": (0, 0),
    "check_error": (0,),
    "device": (0,),
    "device_of": (torch.ones(1),),
    "manual_seed": (1,),
    "manual_seed_all": (1,),
    "set_device": (0,),
    "set_per_process_memory_fraction": (1.0,),
    "set_sync_debug_mode": (0,),
}
TESTED_ELSEWHERE = {
    *("graph", "make_graphed_callables", "set_rng_state", "set_rng_state_all"),
    *("set_stream", "stream", "StreamContext", "CudaError"),
}
NEEDS_NVML = {"utilization", "memory_usage", "device_memory_used", "temperature", "power_draw"}
NEEDS_NVML |= {"clock_rate", "list_gpu_processes"}
MODULES = ("graphs", "tunable", "nccl", "gds")
NAMES = [*torch.cuda.__all__] + [
    f"{module}.{name}" for module in MODULES for name in getattr(torch.cuda, module).__all__
]


@pytest.mark.parametrize("name", sorted(set(NAMES) - TESTED_ELSEWHERE))
def test_a_public_name_works_or_is_in_the_manual(name):
    value, short = eval(f"torch.cuda.{name}"), name.removeprefix("graphs.")
    if not callable(value) or short in TESTED_ELSEWHERE:
        assert inspect.ismodule(value) or value is not None
        return
    try:
        value(*ARGUMENTS.get(short, ()))
    except outboard.OutboardError as error:
        if rig.DEVICE == "stand-in" and name in NEEDS_NVML:
            assert "failed on the server" in str(error)
            return
        listed = (rig.ROOT / "docs/programs.md").read_text().partition("## Not supported")[2]
        patterns = [word.replace("*", ".*") for word in re.findall(r"`([\w.*]+)`", listed)]
        assert isinstance(error, NotImplementedError)
        assert any(re.fullmatch(pattern, short) for pattern in patterns)


def test_a_memory_fraction_limits_the_session():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(share := (100 << 20) / total)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == share
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.empty(200 << 20, dtype=torch.uint8, device="cuda")[:1].cpu().numel() == 1


def test_a_memory_history_is_written_here(tmp_path):
    torch.cuda.memory._record_memory_history(max_entries=1000)
    kept = torch.empty(12345, dtype=torch.uint8, device="cuda")
    torch.cuda.memory._dump_snapshot(tmp_path / "history")
    torch.cuda.memory._record_memory_history(None)
    traces = pickle.loads((tmp_path / "history").read_bytes())["device_traces"][0]
    assert rig.NATIVE == "cpu" or kept.nbytes in [event["size"] for event in traces]


def test_sync_debug_mode_finds_a_read():
    x = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.add_(1)
        for read in (x.tolist, x.nonzero):
            with pytest.raises(RuntimeError, match="synchronizing"):
                read()
    finally:
        torch.cuda.set_sync_debug_mode(0)


def test_what_mixture_of_experts_layers_ask_for():
    properties = torch.cuda.get_device_properties(0)
    assert properties.memory_clock_rate >= 0 and properties.memory_bus_width >= 0
    assert rig.holds(torch.histc(torch.tensor([0, 1, 1], device="cuda").int(), 2, 0, 1), [1, 2])


def test_the_plans_for_ffts_and_the_streams_handle():
    torch.backends.cuda.cufft_plan_cache.clear()
    assert torch.backends.cuda.cufft_plan_cache.size == 0
    assert torch.cuda.current_stream().cuda_stream == 0 != torch.cuda.Stream().cuda_stream
