"""A session that was parked goes on as if it never had been."""

import contextlib
import dataclasses
import time

import pytest
import torch
from torch import nn

import late
import rgpu
import rig
from outboard import parked, settings
from outboard.device.session import current, request
from outboard.wire import messages
from proxy import Proxy

# It parks after each frame of commands. Under RGPU_BLOCKING, each operation has a frame.
ALWAYS_PARKING = """
import os, signal, time
from outboard.server.session.frame_loop import FrameLoop
run = FrameLoop._run
def run_and_park(loop, header):
    run(loop, header)
    os.kill(os.getpid(), signal.SIGTERM)
    while not loop._channel._is_stopped:
        time.sleep(0.001)
FrameLoop._run = run_and_park
pass"""


@pytest.fixture(scope="module")
def parking_server():
    with rig.serving(*(("--devices", "2") if rig.DEVICE == "cpu" else ())) as server:
        yield server


@pytest.fixture
def park(parking_server, connect):
    connect(parking_server.address, RGPU_KEEP_VALUES=0)

    def park():
        torch.rgpu.synchronize()
        rig.park(parking_server)

    return park


def train(pause=lambda: None, steps=2):
    torch.manual_seed(3)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))
    model.to("rgpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        scores = model(torch.randn(8, 4, device="rgpu"))
        loss = scores[scores > -9].square().mean()
        pause()
        loss.backward()
        pause()
        optimizer.step()
        optimizer.zero_grad()
    return [tensor.cpu() for tensor in (loss.detach(), *model.state_dict().values())]


def assert_same_bits(found, expected):
    rig.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.values
@pytest.mark.parametrize("is_blocking", [0, 1], ids=["with work in flight", "at every command"])
def test_training_that_is_always_parked_ends_with_the_same_bits(connect, is_blocking):
    steps = 2 if rig.IS_FULL or not is_blocking else 1
    expected = train(steps=steps)
    with rig.serving(command=rig.command_of(ALWAYS_PARKING)) as server:
        connect(server.address, RGPU_BLOCKING=is_blocking)
        assert_same_bits(train(steps=steps), expected)
        assert server.log().count(" restored") > (60 if is_blocking else 8)


def test_parking_between_a_forward_and_its_backward_costs_one_line_each(park, capsys):
    assert_same_bits(train(park, steps=1), train(steps=1))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and all("Restored the session" in line for line in lines)


def test_a_parked_session_has_no_process_until_it_is_used(park, parking_server):
    x = torch.arange(4.0).to("rgpu")
    park()
    del x  # A free is no use.
    time.sleep(0.5)
    assert not parking_server.sessions()
    torch.rgpu.synchronize()
    assert len(parking_server.sessions()) == 1


@pytest.mark.values
def test_views_dtypes_and_sizes_are_as_they_were(park):
    base = torch.arange(600_000.0, device="rgpu")  # More than one piece.
    view, empty = base[5:9], torch.empty(0, device="rgpu")
    others = [
        base[:3].to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.cfloat, torch.uint8)
    ]
    sparse = base[:3].to_sparse()
    park()
    view.add_(1)
    assert base[4:10].tolist() == [4, 6, 7, 8, 9, 9] and base[-1].item() == 599_999
    assert [other.tolist() for other in others] == [[False, True, True], *[[0, 1, 2]] * 3]
    assert empty.resize_(2).fill_(3).tolist() == [3, 3] and sparse.to_dense().tolist() == [0, 1, 2]


@pytest.mark.two_devices
def test_each_device_and_generator_goes_on(park):
    def draws(pause):
        torch.manual_seed(5)
        own = torch.Generator("rgpu:1").manual_seed(6)
        sources = [
            {"device": "rgpu:0"},
            {"device": "rgpu:1"},
            {"device": "rgpu:1", "generator": own},
        ]
        first = [torch.rand(3, **source) for source in sources]
        pause()
        drawn = [(a + torch.rand(3, **how)).cpu() for a, how in zip(first, sources, strict=True)]
        return drawn, own.get_state()

    assert_same_bits(draws(park), draws(list))


@pytest.mark.values
def test_settings_are_as_they_were(park):
    torch.set_default_dtype(torch.float64)
    try:
        torch.rgpu.set_per_process_memory_fraction(0.5)
        whole = torch.ones(1, dtype=torch.long, device="rgpu")
        assert (whole / 3).item() == 1 / 3
        park()
        assert (whole / 3).item() == 1 / 3
        assert torch.rgpu.get_per_process_memory_fraction() == 0.5
    finally:
        torch.set_default_dtype(torch.float32)


def test_events_and_peaks_span_it(park):
    start, middle, end = (torch.rgpu.Event(enable_timing=True) for _ in range(3))
    start.record()
    torch.ones(1 << 20, device="rgpu")
    middle.record()
    peak = torch.rgpu.max_memory_allocated()
    park()
    time.sleep(0.3)
    end.record()
    assert 0 <= start.elapsed_time(middle) < start.elapsed_time(end) >= 300
    assert torch.rgpu.max_memory_allocated() == peak >= 4 << 20
    torch.rgpu.reset_peak_memory_stats()
    assert torch.rgpu.max_memory_allocated() < peak


def test_a_failed_tensor_stays_failed_and_a_failed_step_skipped(park, parking_server):
    layer = nn.Linear(4, 1).to("rgpu")
    optimizer, before = torch.optim.SGD(layer.parameters(), 1), layer.weight.detach().cpu()
    failed = late.fail(torch.ones(4, device="rgpu"))
    layer(torch.ones(4, device="rgpu")).sum().backward()
    current().server.link.drain(rig.PATIENCE)  # This leaves the failure unread.
    rig.park(parking_server)
    optimizer.step()
    with pytest.raises(rgpu.RemoteError, match="That step was skipped"):
        torch.rgpu.synchronize()
    park()
    with pytest.raises(rgpu.RemoteError, match="has no value"):
        failed.cpu()
    assert_same_bits(layer.weight.detach().cpu(), before)


def test_attention_keeps_what_its_backward_needs(park):
    def gradient(pause):
        torch.manual_seed(1)
        x = torch.randn(2, 2, 9, 8).to("rgpu").requires_grad_()
        out = nn.functional.scaled_dot_product_attention(
            x, x, x, dropout_p=0.2 * (rig.DEVICE != "cpu")
        )
        pause()
        return torch.autograd.grad(out.square().sum(), x)[0].cpu()

    assert_same_bits(gradient(park), gradient(list))


def test_cuda_graphs_are_made_again(park):
    def replays(pause):
        torch.manual_seed(2)
        x, first, second = (
            torch.ones(4, device="rgpu"),
            torch.rgpu.CUDAGraph(),
            torch.rgpu.CUDAGraph(),
        )
        with torch.rgpu.graph(first):
            y = x.add_(1) * torch.rand(4, device="rgpu")
        with torch.rgpu.graph(second, pool=first.pool()):
            z = y + 1
        found = []
        for step in range(4):
            first.replay()
            if step == 1:
                pause()
            second.replay()
            found.append(z.cpu())
        return found

    assert_same_bits(replays(park), replays(list))


@pytest.mark.stand_in
def test_a_restored_graph_is_one_launch_from_its_second_replay(park):
    x, graph = torch.ones(4, device="rgpu"), torch.rgpu.CUDAGraph()
    with torch.rgpu.graph(graph):
        y = (x + 1) * 2
    park()
    graph.replay()
    torch.rgpu.synchronize()
    before = rig.panel().graph_launches
    graph.replay()
    assert y.cpu().shape == (4,) and rig.panel().graph_launches == before + 1


@pytest.mark.parametrize(
    "compiler", ["eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.values])]
)
def test_compiled_graphs_are_made_again(park, parking_server, compiler):
    def results(pause):
        torch.compiler.reset()
        torch.manual_seed(4)
        backend = rgpu.compile_backend(compiler=compiler)
        step = torch.compile(lambda x: x.add_(1).sin().mean(0), backend=backend, dynamic=True)
        found = []
        for rows in (300, 500, 700, 300):
            if rows == 700:
                pause()
            x = torch.randn(rows).to("rgpu")
            found += step(x).cpu(), x.cpu()
        return found

    assert_same_bits(results(park), results(list))


@pytest.mark.slow
@pytest.mark.values
def test_a_restored_graph_takes_the_same_sizes_as_fixed(park):
    """So a size that it has not seen needs no new kernel, as before."""
    torch.compiler.reset()
    step = torch.compile(lambda x: x.sin().mean(0), backend=rgpu.compile_backend(), dynamic=True)

    def seconds_after(*sizes):
        for size in sizes:
            step(torch.ones(size, device="rgpu")).cpu()
        return request(messages.ReportCompiling()).seconds

    before = seconds_after(300, 500)
    park()
    assert 0 < before < seconds_after(700) == seconds_after(900, 300)


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_transfer_goes_on_where_it_was_parked(parking_server, connect, way):
    data = torch.arange(6_000_000, dtype=torch.int32)
    with Proxy(parking_server.port) as proxy:
        connect(proxy.address)
        (session,) = parking_server.sessions()[-1:]

        def lose_the_rest_and_park():
            proxy.go_silent()
            session.terminate()
            rig.wait_until(lambda: rig.is_gone(session))
            proxy.cut()

        proxy.after(way, 9_000_000, lose_the_rest_and_park)
        assert torch.equal(data.to("rgpu").cpu(), data) and proxy.traps_sprung == 1
        rgpu.reset()


def test_a_laptop_that_slept_past_the_grace_gets_its_session_back(connect, capsys):
    with rig.serving(RGPU_SESSION_GRACE=0) as server, Proxy(server.port) as proxy:
        connect(proxy.address, RGPU_KEEP_VALUES=0)
        x = torch.arange(3.0).to("rgpu")
        torch.rgpu.synchronize()
        proxy.server_port = None
        proxy.cut()
        rig.wait_until(lambda: "parked for 24 h" in server.log())
        proxy.server_port, before = server.port, proxy.connections
        rig.wait_until(lambda: proxy.connections > before)
        time.sleep(0.3)
        assert not server.sessions()  # Reconnecting is no use.
        assert x.tolist() == [0, 1, 2] and "grace period of 0 s" in capsys.readouterr().err
        rgpu.reset()


@pytest.mark.cuda_server
def test_an_rnns_reserve_does_not_move_to_another_model(park):
    rnn = nn.LSTM(4, 4).to("rgpu")
    for is_moved in (False, True):
        out = rnn(torch.ones(3, 2, 4, device="rgpu"))[0].sum()
        park()
        for entry in parked.entries(settings.data_folder() / "parked/served") * is_moved:
            entry.write(dataclasses.replace(entry.read(), model="Another"))
        expected = pytest.raises(rgpu.RemoteError, match="another model")
        with expected if is_moved else contextlib.nullcontext():
            out.backward()
            rnn.weight_ih_l0.grad.cpu()
