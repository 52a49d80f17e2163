"""Triton kernels run on the server: interpreted on a CPU, and really compiled on the stand-in."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

import late
import rgpu
import rig

triton = pytest.importorskip("triton")
tl = triton.language
FILE = Path(__file__).with_name("triton_kernels.py")
spec = importlib.util.spec_from_file_location("triton_kernels", FILE)
kernels = sys.modules["triton_kernels"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(kernels)


@pytest.fixture(scope="module")
def allowing():
    with rig.serving("--allow-kernels") as server:
        yield server


@pytest.fixture
def x(allowing, connect):
    connect(allowing.address)
    return torch.arange(10.0).to("rgpu")


def scaled(x, BLOCK=4, **named):
    y = torch.empty_like(x)
    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)  # noqa: E731
    kernels.scale[grid](x, y, x.numel(), BLOCK=BLOCK, **named)
    return y


def test_a_kernel_brings_its_functions_and_constants_and_then_costs_one_message(x):
    rig.assert_close(scaled(x, shift=0.5, BLOCK=2), 3 * x + 0.5)
    y = torch.zeros_like(x)
    kernels.scale[(1,)](x[2:], y[1:], 3, 1.0)
    torch.rgpu.synchronize()
    inputs = x[5:], y[4:]
    kernels.scale[(1,)](*inputs, 0, 0.0)
    with rig.counting() as added:
        kernels.scale[(2,)](*inputs, 5, 2.0)
    assert (added["messages"], added["waits"]) == (1, 0)
    assert rig.holds(y, [0, 7, 10, 13, 17, 20, 23, 26, 29, 0])


def test_a_constant_that_changes_is_sent_again(x, monkeypatch):
    rig.assert_close(scaled(x), 3 * x)
    monkeypatch.setattr(kernels, "FACTOR", tl.constexpr(5))
    rig.assert_close(scaled(x), 5 * x)


def test_arguments_may_be_functions_dtypes_strings_tuples_and_none(x):
    y = torch.empty(4, device="rgpu")
    kernels.apply[(1,)](x, y, None, kernels.twice, tl.float32, "negated")
    rig.assert_close(y, -2 * x[:4])
    kernels.apply[(1,)](x, y, x, FUNCTION=kernels.grow, DTYPE=tl.float32, MODE="", num_warps=1)
    rig.assert_close(y, x[:4].exp() + x[:4].tanh() ** 2 + x[:4])
    kernels.add_pair[(1,)]((x, x[1:]), (0, 10), y)
    rig.assert_close(y, x[:4] + 10 * x[1:5])


def test_a_tensor_descriptor_is_an_argument(x):
    from triton.tools.tensor_descriptor import TensorDescriptor

    source, target = torch.ones(16, 16, device="rgpu"), torch.zeros(16, 16, device="rgpu")
    kernels.copy_block[(1,)](*(TensorDescriptor.from_tensor(t, [16, 16]) for t in (source, target)))
    rig.assert_close(target, source + 1)


def test_autotuning_passes_over_what_cannot_run_and_changes_no_tensor(x):
    kernels.accumulate.cache.clear()
    total = torch.zeros(10, device="rgpu")
    for n in (10, 10, 3):
        kernels.accumulate[lambda meta: (triton.cdiv(10, meta["BLOCK"]),)](total, n)
    assert kernels.accumulate.best_config.kwargs["BLOCK"] > 1
    assert rig.holds(total, [5] * 3 + [4] * 7)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return scaled(x)

    @staticmethod
    def backward(context, gradient):
        return scaled(gradient.contiguous())


@pytest.mark.parametrize(
    "compiler", [None, "eager", pytest.param("inductor", marks=[pytest.mark.slow])]
)
def test_it_works_in_a_function_of_autograd_and_under_compile(x, compiler):
    def loss(x):
        return Scale.apply(x.sin()).square().sum()

    if compiler:
        torch.compiler.reset()
        loss = torch.compile(loss, backend=rgpu.compile_backend(compiler), fullgraph=True)
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    rig.assert_close(gradient, 18 * x.sin() * x.cos())


def test_a_failure_names_the_kernel_and_leaves_no_value_where_it_may_have_written(x):
    weight, target = x.requires_grad_(), torch.nn.Parameter(torch.zeros(4, device="rgpu"))
    kernels.mistaken[(1,)](weight, target)
    with pytest.raises(
        rgpu.RemoteError, match=r"(?s)test_triton.py:\d+ .* mistaken, .*no_such"
    ) as e:
        torch.rgpu.synchronize()
    line = 1 + next(n for n, text in enumerate(FILE.read_text().split("\n")) if "mistake." in text)
    assert rig.DEVICE != "cpu" or f"triton_kernels.py:{line}:" in str(e.value)
    with pytest.raises(rgpu.RemoteError, match="has no value"):
        target.cpu()
    assert (weight + 0).tolist() == list(range(10)) or not rig.HAS_VALUES


def test_a_kernel_that_is_skipped_spares_weights_and_not_its_other_results(x):
    weight, y = torch.nn.Parameter(x.clone()), torch.zeros(4, device="rgpu")
    kernels.apply[(1,)](weight, y, late.fail(x), kernels.twice, tl.float32, "")
    with pytest.raises(rgpu.RemoteError):
        torch.rgpu.synchronize()
    with pytest.raises(rgpu.RemoteError, match="has no value"):
        y.cpu()
    rig.assert_close(weight, x)


def test_what_cannot_work_is_refused_at_the_call(x):
    for _ in range(2):
        for stray in (torch.ones(10), torch.ones(())):
            with pytest.raises(ValueError, match="cpu tensor"):
                kernels.scale[(1,)](stray, x, 1)
        scaled(x)
    with pytest.raises(RuntimeError, match=r"pointer from a number.*--on-host"):
        kernels.through_a_table[(1,)](torch.tensor([x.data_ptr()]).to("rgpu"), x)


def test_a_plain_server_refuses_by_name():
    from torch.utils._triton import has_triton

    scaled(torch.ones(4, device="rgpu"))
    with pytest.raises(rgpu.RemoteError, match=r"scale: .*--allow-kernels"):
        torch.rgpu.synchronize()
    assert not has_triton()


def test_libraries_get_the_servers_answers(x):
    from torch._dynamo.utils import is_compile_supported
    from torch.utils._triton import has_triton

    driver = triton.runtime.driver.active
    assert has_triton() and is_compile_supported("rgpu")
    assert divmod(driver.get_current_target().arch, 10) == torch.rgpu.get_device_capability()
    assert driver.utils.get_device_properties(0)["max_shared_mem"] > 0
    compiled = kernels.scale.warmup(torch.float32, torch.float32, 10, 0.0, 16, grid=(1,))
    assert compiled.n_regs >= 0 and compiled.metadata.shared >= 0
    assert rig.DEVICE == "cpu" or ".entry scale" in compiled.asm["ptx"]
    compiled[(1, 1, 1)](x, y := torch.empty_like(x), 10, 0.0, 16)
    rig.assert_close(y, 3 * x)


def test_bfloat16_is_right(x):
    source, found = torch.randn(16, 16).bfloat16(), torch.empty(5, 16, device="rgpu").bfloat16()
    kernels.in_bfloat16[(1,)](source.to("rgpu"), found)
    row, product = source[0], source.float() @ source.float()
    expected = [row * row - row, torch.where(row < 0.25, -row, row / 3), source.sum(1)]
    expected += [product.amax(1).bfloat16(), torch.arange(16).bfloat16() + row]
    rig.assert_close(found, torch.stack(expected), rtol=0.03, atol=0.05)


def test_a_kernel_is_captured_in_a_graph_and_outlives_parking(x, allowing):
    scaled(x)
    with torch.rgpu.graph(graph := torch.rgpu.CUDAGraph()):
        y = scaled(x)
    torch.rgpu.synchronize()
    rig.park(allowing)
    x.add_(1)
    graph.replay()
    rig.assert_close((y, scaled(x)), (3 * x, 3 * x))
