"""CUDA graphs. A CPU server shows their values, and a CUDA one runs PyTorch's real capture."""

import copy
import gc
import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import late
import rgpu
import rig
from rig import assert_close, holds

api = torch.rgpu


def captured(function, **options):
    graph = api.CUDAGraph()
    with api.graph(graph, **options):
        result = function()
    return graph, result


def numbers(*values):
    return torch.tensor(values).to("rgpu")


def test_a_capture_runs_nothing_and_a_replay_is_one_message():
    x, total = numbers(1.0, 2.0), numbers(0.0, 0.0)
    graph, y = captured(lambda: total.add_(x * 2).square())
    assert total.tolist() == [0, 0]
    x.copy_(torch.tensor([3.0, 4.0]))
    launches = rig.panel().graph_launches
    with rig.counting() as added:
        graph.replay()
        graph.replay()
    assert (added["messages"], added["waits"]) == (2, 0) and holds(y, [144, 256])
    assert rig.panel().graph_launches - launches == (2 if rig.DEVICE == "stand-in" else 0)


def test_a_copy_is_captured_and_not_done():
    """Copies work on the stand-in too, so this shows there that addresses stay right."""
    source, target = numbers(1, 2), numbers(0, 0)
    graph, twin = captured(lambda: target.copy_(source.clone()).clone())
    assert target.tolist() == [0, 0]
    for values in ([3, 4], [5, 6]):
        source.copy_(torch.tensor(values))
        graph.replay()
        assert target.tolist() == twin.tolist() == values


def test_numbers_offsets_and_settings_are_frozen():
    x, scale, whole = numbers(1.0, 2.0, 3.0), torch.tensor(2.0), numbers(1)
    graph, (y, third) = captured(lambda: (x[1:] * scale + 0.5, whole / 3))
    scale.fill_(100)
    torch.set_default_dtype(torch.float64)
    try:
        other = whole / 3
        graph.replay()
        assert_close(
            [third, other, whole / 3], [torch.tensor([1 / 3]).float(), *[torch.tensor([1 / 3])] * 2]
        )
    finally:
        torch.set_default_dtype(torch.float32)
    assert holds(y, [4.5, 6.5])


MODELS = {
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0), (5, 3, 16)),
    "convnet": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.LogSigmoid()
        ).to(memory_format=torch.channels_last),
        (2, 3, 6, 6),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_whole_training_step_learns_as_without_a_graph(name, fused):
    make, shape = MODELS[name]
    original, batches = make(), torch.randn(6, *shape).to("rgpu")

    def train(uses_graph):
        model, x = copy.deepcopy(original).to("rgpu"), batches[0].clone()
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, capturable=True, fused=fused)

        def step():
            optimizer.zero_grad()
            loss = model(x).sin().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        with api.stream(api.Stream()):
            losses = [step()]
        graph, loss = captured(step) if uses_graph else (None, None)
        for batch in batches[1:]:
            x.copy_(batch)
            losses.append((graph.replay(), loss.clone())[1] if graph else step())
        return losses, model.state_dict()

    assert_close(train(True), train(False))


def test_a_call_whose_layouts_must_be_asked_for_can_be_captured_unseen(own_server):
    norm, x = nn.BatchNorm2d(3).to("rgpu").eval(), torch.randn(2, 3, 4, 5).to("rgpu")
    running, state = nn.BatchNorm2d(3).to("rgpu"), api.get_rng_state().clone()
    with torch.no_grad():
        graph, y = captured(lambda: F.logsigmoid(running(norm(x)).transpose(1, 3)))
        assert running.running_var.tolist() == [1] * 3 and torch.equal(state, api.get_rng_state())
        graph.replay()
        assert_close(y, F.logsigmoid(running(norm(x)).transpose(1, 3)))


def test_graphed_callables_have_the_gradients_of_plain_ones():
    plain = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to("rgpu") for _ in range(2)]
    examples = tuple((torch.zeros(3, 4, device="rgpu", requires_grad=True),) for _ in plain)
    graphed = api.make_graphed_callables(tuple(copy.deepcopy(plain)), examples)
    for _ in range(3):
        x, outcomes = torch.randn(3, 4).to("rgpu").requires_grad_(), []
        for first, second in (plain, graphed):
            y = second(first(x))
            leaves = [x, *first.parameters(), *second.parameters()]
            outcomes.append([t.clone() for t in (y, *torch.autograd.grad(y.sum(), leaves))])
        assert_close(*outcomes)


def draw(generator=None):
    return torch.rand(5, device="rgpu", generator=generator)


def test_each_replay_draws_the_numbers_that_come_next():
    own = torch.Generator("rgpu")

    def from_the_start(step):
        torch.manual_seed(1), own.manual_seed(2)
        return [[t.clone() for t in step()] for _ in range(3)], api.get_rng_state(), own.get_state()

    graph, drawn = captured(lambda: (draw(), draw(own)))
    (ours, *our_states), (eager, *states) = map(
        from_the_start, (lambda: graph.replay() or drawn, lambda: (draw(), draw(own)))
    )
    assert_close(ours, eager)
    assert all(map(torch.equal, our_states, states))


def test_checkpointed_dropout_draws_the_same_in_its_backward():
    x = torch.ones(256, device="rgpu", requires_grad=True)

    def step():
        y = checkpoint(F.dropout, x, use_reentrant=False)
        return y, *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = captured(step)
    states = []
    for run in (graph.replay, step):
        torch.manual_seed(1)
        run()
        states.append(api.get_rng_state().clone())
    assert_close(gradient, y)
    assert torch.equal(*states)


@pytest.mark.parametrize("captures", ["forward", "backward"])
def test_attention_with_dropout_may_have_only_one_half_captured(captures):
    q, side = torch.randn(2, 2, 9, 16).to("rgpu").requires_grad_(), api.Stream()

    def run(half, function):
        if half != captures:
            with api.stream(side):
                return function()
        graph, result = captured(function, stream=side)
        graph.replay()
        return result

    mixed = run("forward", lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=0.3))
    [gradient] = run("backward", lambda: torch.autograd.grad(mixed.sum(), q))
    assert gradient.cpu().shape == q.shape


def test_a_graph_keeps_what_it_uses_alive_and_gives_all_back():
    gc.collect()
    captured(lambda: draw() @ draw())  # cuBLAS keeps a workspace for the stream.
    before, x = api.memory_allocated(), torch.arange(1000).to("rgpu")
    graph, y = captured(x.clone)
    del x
    others = [torch.full((1000,), 7).to("rgpu") for _ in range(5)]
    graph.replay()
    assert y.tolist() == list(range(1000))
    del graph, others
    assert y.tolist() == list(range(1000))
    del y
    assert api.memory_allocated() == before


def test_a_tensor_that_is_only_allocated_in_the_capture_can_be_filled_later():
    graph, (x, y) = captured(lambda: (x := torch.empty(2, device="rgpu"), x.clone()))
    x.copy_(torch.tensor([1.0, 2.0]))
    graph.replay()
    assert x.tolist() == y.tolist() == [1, 2]


def test_results_may_be_resized_in_the_capture():
    x = numbers(1.0, 2.0)
    graph, (y, z) = captured(lambda: (torch.neg(x, out=x.new_empty(0)), (x + 1).resize_(9)[:2]))
    graph.replay()
    assert holds(y, [-1, -2]) and holds(z, [2, 3])


def test_graphs_share_a_pool_and_feed_each_other():
    x = numbers(1, 2)
    first, y = captured(lambda: x.clone().clone())
    second, z = captured(lambda: y.clone().clone(), pool=first.pool())
    third, w = captured(z.clone, pool=api.graph_pool_handle())
    for graph in (first, second, third):
        graph.replay()
    assert w.tolist() == [1, 2] and first.pool() == second.pool() != third.pool()


def test_plans_may_be_forgotten_during_and_after_a_capture():
    from outboard.device.core import core

    x = numbers(1.0)
    graph, y = captured(lambda: ((x + 1).exp2(), core.forget_plans())[0] * 3)
    core.forget_plans()
    x.neg().abs().sqrt()
    graph.replay()
    assert holds(y, [12])


def test_assigning_a_number_through_a_mask_can_be_captured():
    x = numbers(1.0, -2.0, 3.0)
    graph, _ = captured(lambda: x.__setitem__(x < 0, 0))
    graph.replay()
    assert holds(x, [1, 0, 3])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x.sum().item(), r"as \.item\(\)"),
        (torch.Tensor.cpu, r"as \.item\(\)"),
        (lambda x: torch.ones(2).to("rgpu"), "A copy from the CPU"),
        (lambda x: x.copy_(torch.ones(2).pin_memory(), non_blocking=True), "A copy from the CPU"),
        (torch.nonzero, "aten::nonzero"),
        (lambda x: x[x > 0], "aten::index"),
        (lambda x: api.synchronize(), "Waiting for the GPU"),
        (lambda x: api.current_stream().synchronize(), "Waiting for the GPU"),
        (lambda x: api.manual_seed(3), "Seeding"),
        (lambda x: api.get_rng_state().tolist(), "saved during the capture"),
        (lambda x: api.CUDAGraph().capture_begin(), "one at a time"),
        (lambda x: x @ x[:1], "inconsistent tensor size|size mismatch"),
        pytest.param(lambda x: x.to("rgpu:1"), "second GPU", marks=pytest.mark.two_devices),
        pytest.param(
            lambda x: x.masked_fill(x > 0, x[0]),
            "aten::masked_fill.*test_captures.*synchroniz",
            marks=pytest.mark.cuda_server,
        ),
    ],
)
def test_what_cannot_be_captured_is_named_and_harms_nothing(mistake, words):
    x, graph, made = numbers(1.0, 2.0), api.CUDAGraph(), []
    with pytest.raises(RuntimeError, match=words), api.graph(graph):
        made.append(x.add_(draw()[:2]) * 2)
        mistake(x)
    assert x.tolist() == [1, 2] and not api.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.raises(rgpu.RemoteError, match="no value"):
        made[0].cpu()
    with api.graph(graph):
        y, _ = x.clone(), draw()
    graph.replay()
    assert y.tolist() == [1, 2] and len(draw().tolist()) == 5


@pytest.mark.cuda_server
def test_a_call_that_spoils_the_capture_is_named_with_its_line_and_random_numbers_go_on(connect):
    with rig.serving("--import", rig.ROOT / "tests/device/custom_operations.py") as server:
        source = """
            import torch, rgpu, custom_operations
            x, graph = torch.ones(2).to("rgpu"), torch.rgpu.CUDAGraph()
            try:
                with torch.rgpu.graph(graph):
                    custom_operations.after_waiting(x + torch.rand(2, device="rgpu"))
            except torch.AcceleratorError as error:
                print(str(error).partition(" failed")[0])
            torch.rand(2, device="rgpu").cpu(), torch.rgpu.empty_cache()
            with torch.rgpu.graph(graph):
                y, _ = x.clone(), torch.rand(2, device="rgpu")
            graph.replay()
            print(y.tolist())
        """
        done = rig.python(
            source, RGPU_OPSERVER=server.address, PYTHONPATH=rig.ROOT / "tests/device"
        )
    assert rig.output_of(done).splitlines() == ["ours::after_waiting at <string>:6", "[1.0, 1.0]"]


def test_an_optimizer_that_would_freeze_its_count_is_refused():
    weight = nn.Parameter(numbers(1.0))
    weight.grad = numbers(1.0)
    with pytest.raises(RuntimeError, match="capturable is False"):
        captured(torch.optim.Adam([weight]).step)


def test_a_resized_tensor_ends_the_graphs_that_use_it():
    x = numbers(1, 2)
    graph, y = captured(x.clone)
    graph.replay()
    x.resize_(1 << 20)
    with pytest.raises(RuntimeError, match="resized"):
        graph.replay()
    assert y.tolist() == x[:2].tolist() == [1, 2]


def test_a_replay_on_a_failed_input_gives_no_value_until_the_input_is_mended():
    x, log, other = numbers(1.0, 2.0), numbers(0.0, 0.0), numbers(5)
    graph, y = captured(lambda: (log.copy_(x), x.clone())[1])
    place = f"{__file__}:{inspect.currentframe().f_lineno + 1}"
    x.copy_(late.fail(x))
    graph.replay()
    for written in (y, log, y):
        with pytest.raises(rgpu.RemoteError, match=place):
            written.cpu()
    with pytest.raises(rgpu.RemoteError, match=place):
        captured(x.clone)
    x.copy_(torch.tensor([3, 4]))
    graph.replay()
    assert y.tolist() == log.tolist() == [3, 4] and other.tolist() == [5]


@pytest.mark.cpu_server
def test_a_replay_that_fails_halfway_leaves_nothing_half_written():
    x, index, count = numbers(1.0, 2.0), numbers(0), numbers(0)
    graph, y = captured(lambda: (count.add_(1), x[index])[1])
    index.fill_(9)
    graph.replay()
    for written in (y, count):
        with pytest.raises(IndexError, match="aten::index"):
            written.cpu()


def test_only_the_streams_that_have_joined_are_captured():
    x, eager, side, seen = numbers(1), numbers(0), api.Stream(), []

    def work():
        thread = threading.Thread(target=lambda: seen.append(eager.copy_(numbers(7)).item()))
        thread.start()
        thread.join()
        y, main = x.clone(), api.current_stream()
        with api.stream(side):
            seen.append(api.is_current_stream_capturing())
            with pytest.raises(RuntimeError, match="outside the CUDA graph"):
                y.clone()
            side.wait_stream(main)
            seen.append(api.is_current_stream_capturing())
            return y.clone()

    graph, z = captured(work)
    x.copy_(torch.tensor([3])), eager.copy_(torch.tensor([8]))
    graph.replay()
    assert seen == [7, False, True] and (z.item(), eager.item()) == (3, 8)


def test_the_default_stream_and_a_second_capture_are_refused():
    graph, _ = captured(draw)
    with pytest.raises(RuntimeError, match="non-default stream"):
        api.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="already owns"), api.graph(graph):
        pass
    with pytest.raises(NotImplementedError, match="debug_dump"):
        graph.debug_dump("graph.dot")
    graph.reset()
    with api.graph(graph):
        draw()


def test_a_graph_of_an_ended_session_raises(own_server):
    graph, _ = captured(draw)
    rgpu.reset()
    with pytest.raises(rgpu.SessionLost):
        graph.replay()


@pytest.mark.cuda_server
def test_the_memory_of_a_pool_is_not_offered_to_other_tensors(connect):
    with rig.serving("--memory-fraction", "0.1") as server:
        connect(server.address)
        share = api.mem_get_info()[0] // 10
        graph, _ = captured(
            lambda: torch.zeros(7 * share, dtype=torch.uint8, device="rgpu")[:1].clone()
        )
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(4 * share, dtype=torch.uint8, device="rgpu")
        del graph
        torch.empty(4 * share, dtype=torch.uint8, device="rgpu")[:1].cpu()
