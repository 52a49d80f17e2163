"""`torch.compile(mode="reduce-overhead")`. No result may change while the program holds it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rgpu
import rig
from rig import assert_close

EAGER = rgpu.compile_backend(compiler="eager")
pytestmark = pytest.mark.filterwarnings("error:.*uncompiled")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def graph_launches(step):
    torch.rgpu.synchronize()
    before = rig.panel().graph_launches
    step()
    torch.rgpu.synchronize()
    return rig.panel().graph_launches - before


@pytest.mark.slow
@pytest.mark.parametrize("backend", [EAGER, "inductor"], ids=["eager", "inductor"])
@pytest.mark.parametrize("passes", [1, 2])
def test_training_gives_what_it_gives_uncompiled_and_comes_to_be_replayed(backend, passes):
    original = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
    batches = torch.randn(12, passes, 4, 8)

    def train(is_compiled):
        model, losses = copy.deepcopy(original).to("rgpu"), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        forward = (
            torch.compile(model, backend=backend, mode="reduce-overhead") if is_compiled else model
        )

        def step(parts):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.zero_grad()
            for part in parts:
                losses.append(forward(part.to("rgpu")))
                losses[-1].square().sum().backward()
            optimizer.step()

        replays = [graph_launches(lambda parts=parts: step(parts)) for parts in batches]
        assert replays[-1] == (2 * passes if is_compiled and rig.DEVICE == "stand-in" else 0)
        return losses, model.state_dict()

    assert_close(train(True), train(False), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("first_held", [0, 5])
def test_results_that_are_held_stay_right_whenever_the_holding_starts(first_held):
    compiled = torch.compile(lambda x: x.clone(), backend=EAGER, mode="reduce-overhead")
    held, fixed = {}, torch.tensor([-1]).to("rgpu")
    for number in range(24):
        x = (
            fixed.copy_(torch.tensor([number]))
            if number < 12
            else torch.tensor([number]).to("rgpu")
        )
        if number >= first_held:
            held[number] = compiled(x)
        else:
            assert compiled(x).item() == number
    assert [y.item() for y in held.values()] == list(held)


def test_a_cache_is_written_in_place_even_when_it_is_replaced():
    def decode(cache, token):
        cache.add_(token)
        return cache.sum() * torch.tensor(2.0)

    def run(function):
        totals, cache = [], torch.zeros(3, device="rgpu")
        for number in range(16):
            cache = cache.clone() if number % 5 == 4 else cache
            totals.append(function(cache, torch.full((1,), number).to("rgpu").expand(3)))
        return totals, cache

    assert_close(run(torch.compile(decode, backend=EAGER, mode="reduce-overhead")), run(decode))


def test_a_number_on_the_host_is_not_frozen():
    compiled = torch.compile(lambda x, n: x * n, backend=EAGER, mode="reduce-overhead")
    x = torch.ones(2, device="rgpu")
    for n in range(8):
        assert rig.holds(compiled(x, torch.tensor(float(n))), [n, n])


def test_attention_with_dropout_is_replayed_with_new_numbers():
    def attend(q):
        return F.scaled_dot_product_attention(q * 1, q, q, dropout_p=0.3).sum()

    compiled = torch.compile(attend, backend=EAGER, mode="reduce-overhead")
    q, states = torch.randn(2, 2, 9, 16).to("rgpu").requires_grad_(), set()
    for _ in range(10):
        replays = graph_launches(lambda: torch.autograd.grad(compiled(q), q))
        states.add(tuple(torch.rgpu.get_rng_state().tolist()))
    assert len(states) == 10 and replays == (2 if rig.DEVICE == "stand-in" else 0)


@pytest.mark.parametrize("warm_up_calls", [0, 4])
def test_a_compiled_function_can_be_part_of_the_programs_own_graph(warm_up_calls):
    compiled = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
    x, graph = torch.zeros(3, device="rgpu"), torch.rgpu.CUDAGraph()
    for _ in range(warm_up_calls):
        compiled(x)
    with torch.rgpu.graph(graph):
        y = compiled(x)
    del compiled
    torch.compiler.reset()
    x.fill_(1)
    graph.replay()
    assert_close(y, torch.ones(3).sin() * 2)


@pytest.mark.stand_in
def test_nothing_is_captured_unless_the_program_asks():
    compiled, x = torch.compile(lambda x: x + 1, backend=EAGER), torch.ones(2, device="rgpu")
    assert graph_launches(lambda: [compiled(x).neg() for _ in range(50)]) == 0
