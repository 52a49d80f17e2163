"""Most of these ship graphs without Inductor, which takes seconds for each."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import rgpu
import rig

EAGER = rgpu.compile_backend(compiler="eager")
pytestmark = pytest.mark.filterwarnings("error:.*uncompiled")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def on_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def outcome(function, inputs, device):
    placed = [x.to(device, copy=True).requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*placed)
    result.square().sum().backward()
    return on_cpu([result, *(x.grad for x in placed)])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.mix = nn.Linear(8, 24, bias=False)

    def forward(self, x):
        x = self.norm(self.convolve(x)).relu().flatten(2).transpose(1, 2)
        q, k, v = self.mix(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).square().mean()


@pytest.mark.parametrize(
    "options",
    [{"backend": EAGER}, pytest.param({"backend": "rgpu"}, marks=pytest.mark.slow)],
    ids=["eager", "inductor"],
)
def test_a_step_trains_as_on_the_cpu_for_one_message_per_graph(options):
    reference = Block().to(memory_format=torch.channels_last)
    model, x = copy.deepcopy(reference).to("rgpu"), torch.randn(2, 3, 6, 6)
    compiled, placed = torch.compile(model, dynamic=False, **options), x.to("rgpu")
    one = torch.ones((), device="rgpu")
    for _ in range(4):
        with rig.counting() as added:
            loss = compiled(placed)
            gradients = torch.autograd.grad(loss, [*model.parameters()], one)
        expected = reference(x)
        wanted = torch.autograd.grad(expected, [*reference.parameters()])
        rig.assert_close(on_cpu([loss, gradients]), [expected, wanted])
    assert (added["messages"], added["waits"], added["plan_misses"]) == (2, 0, 0)
    rig.assert_close(on_cpu(model.state_dict()), reference.state_dict())


@pytest.mark.slow
def test_plain_compile_uses_the_server_and_follows_changing_shapes():
    def function(x):
        return (x.sin() * x.size(0)).reshape(x.size(0) * 2, -1).softmax(0)

    compiled = torch.compile(function)
    for rows in (2, 3, 5, 8, 13):
        x = torch.randn(rows, 6)
        placed = x.to("rgpu")
        compiled(placed)
        with rig.counting() as added:
            result = compiled(placed)
        assert added["messages"] == 1
        rig.assert_close(result.cpu(), function(x))


def with_a_graph_break(x, y):
    z = x @ y
    return z.cos() if z.sum().item() > 0 else z.sin()


def through_the_cpu(x, y):
    return (x.exp().cpu() * torch.tensor([1.0, 2, 3, 4])).to(y.device) + y * torch.tensor(2.0)


def by_strides(x, y):
    return (x.t() * 2).as_strided((3, 3), (1, 2), 1) + y[1:, 1:]


def with_data_dependent_sizes(x, y):
    return x[x > 0].sum() * y


def with_a_condition(x, y):
    return torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (y * x,))


def with_complex_numbers(x, y):
    return torch.view_as_real(torch.view_as_complex((x * y).view(-1, 2)).conj() * 1j)


def with_checkpointing(x, y):
    return checkpoint(lambda a: (a @ y).tanh(), x, use_reentrant=False)


def with_several_results(x, y):
    first, second = (x * y).split(2)
    return torch.cat([second, first.max(0).values[None], torch.ones(1, 4, device=x.device)])


def under_autocast(x, y):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        return x @ y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        *(with_a_graph_break, through_the_cpu, by_strides),
        pytest.param(with_data_dependent_sizes, marks=pytest.mark.values),
        *(with_a_condition, with_complex_numbers, with_checkpointing, with_several_results),
        under_autocast,
    ],
)
@pytest.mark.filterwarnings("error:Dynamo (detected|does not know)")  # If it traced the planner.
def test_values_and_gradients_agree_with_the_cpu(function, dynamic):
    compiled = torch.compile(function, backend=EAGER, dynamic=dynamic)
    for _ in range(3):
        inputs = torch.randn(2, 4, 4).unbind()
        rig.assert_close(outcome(compiled, inputs, "rgpu"), outcome(function, inputs, "cpu"))


@pytest.mark.values
def test_mutated_inputs_and_aliased_results_behave_as_without_compiling():
    def function(x, y):
        x[1:].add_(y.sum())
        doubled = y * 2
        return x.view(2, 2).t(), doubled, doubled[1:], y, torch.zeros(2, device=y.device)

    def run(function, device):
        seen, base, y = [], torch.zeros(6, device=device), torch.ones(3, device=device)
        for _ in range(4):
            results = function(base[2:], y)
            for result in results[:2]:
                result.mul_(-1)
            seen.append([tensor.tolist() for tensor in (base, *results)])
        return seen

    assert run(torch.compile(function, backend=EAGER), "rgpu") == run(function, "cpu")


@pytest.mark.two_devices
def test_a_graph_may_span_devices_or_have_no_input():
    function = torch.compile(
        lambda: torch.arange(3, device="rgpu:1").to("rgpu:0") * 2, backend=EAGER
    )
    assert rig.holds(function(), [0, 2, 4]) and function().device.index == 0


@pytest.mark.values
def test_dropout_differs_between_calls_and_repeats_with_the_seed():
    compiled, x = torch.compile(F.dropout, backend=EAGER), torch.ones(64, device="rgpu")
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append([compiled(x).tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_checkpointed_dropout_has_the_right_gradients():
    compiled = torch.compile(
        lambda x: checkpoint(F.dropout, x, use_reentrant=False) * 1, backend=EAGER
    )
    x = torch.ones(64, device="rgpu", requires_grad=True)
    out = compiled(x)
    out.sum().backward()
    rig.assert_close(x.grad, out)


@pytest.mark.cpu_server
def test_a_failure_inside_a_graph_names_the_line_and_gives_no_value():
    compiled = torch.compile(lambda x, index: x[index] + 1, backend=EAGER)
    x = torch.ones(3, device="rgpu")
    result = compiled(x, torch.tensor([7], device="rgpu"))
    with pytest.raises(IndexError, match=r"test_compile.py:\d+ failed.*out of bounds"):
        result.cpu()
    assert rig.holds(compiled(x, torch.tensor([0], device="rgpu")), [2])


def test_a_compiled_function_works_in_a_new_session(own_server):
    compiled = torch.compile(lambda x: x + 1, backend=EAGER)
    for _ in range(2):
        assert rig.holds(compiled(torch.ones(1, device="rgpu")), [2])
        rgpu.reset()
        gc.collect()


@pytest.mark.cpu_server
def test_a_server_with_no_compiler_runs_the_graph_and_says_so(connect, tmp_path):
    with rig.serving(CXX="/nonexistent", TORCHINDUCTOR_CACHE_DIR=tmp_path) as server:
        connect(server.address)
        with pytest.warns(UserWarning, match="Inductor failed there"):
            result = torch.compile(lambda x: x * 2 + 1)(torch.ones(2, device="rgpu"))
        assert rig.holds(result, [3, 3])
        rgpu.reset()


def test_an_unknown_compiler_is_refused():
    with pytest.raises(ValueError, match='Use "inductor" or "eager"'):
        rgpu.compile_backend(compiler="xla")


def test_the_backend_takes_a_mode_as_pypis_rgpu_does():
    backend = rgpu.compile_backend(mode="reduce-overhead", compiler="eager")
    double = torch.compile(lambda x: x * 2, backend=backend)
    assert rig.holds(double(torch.ones(2, device="rgpu")), [2, 2])
    assert rgpu.compile_backend("eager") is rgpu.compile_backend(compiler="eager")
    with pytest.raises(ValueError, match="max-autotune"):
        rgpu.compile_backend(mode="quick")
