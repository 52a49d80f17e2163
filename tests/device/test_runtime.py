"""What a device has beside its operations: streams, events, memory figures and the profiler."""

import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import rig


@pytest.mark.parametrize("kind", [torch.rgpu.Event, torch.Event])
@pytest.mark.values
def test_events_time_the_servers_work_and_recording_does_not_wait(kind):
    x = torch.ones(700, 700, device="rgpu")
    x @ x
    events = [kind(enable_timing=True) for _ in range(3)]
    with rig.counting() as added:
        events[0].record()
        for _ in range(20):
            x @ x
        events[1].record()
        events[2].record()
    assert added["waits"] == 0
    # The client made all three marks at once. Only the server saw work between the first two.
    assert events[0].elapsed_time(events[1]) > events[1].elapsed_time(events[2]) >= 0
    assert events[2].query()


def test_an_event_can_be_recorded_again_and_needs_timing_to_be_timed():
    start, end = (torch.rgpu.Event(enable_timing=True) for _ in range(2))
    for event in (start, end, start):
        event.record()
        time.sleep(0.002)
    assert start.elapsed_time(end) < 0
    plain = torch.rgpu.Event()
    plain.record()
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        plain.elapsed_time(end)


def test_work_on_streams_keeps_its_order_and_makes_no_waits():
    x, side = torch.ones(4, device="rgpu", requires_grad=True), torch.rgpu.Stream()
    main = torch.rgpu.current_stream()
    with rig.counting() as added:
        side.wait_stream(main)
        with torch.rgpu.stream(side):
            assert torch.rgpu.current_stream() == side != main
            y = x * 2
            y.record_stream(main)
        main.wait_event(side.record_event())
        (y + 1).sum().backward()
    assert added["waits"] == 0 and torch.rgpu.current_stream() == torch.rgpu.default_stream()
    assert rig.holds(x.grad, [2] * 4) and side.query()


@pytest.mark.parametrize("api", [torch.rgpu, torch.accelerator])
def test_memory_figures_follow_a_tensor(api):
    before = api.memory_allocated()
    api.reset_peak_memory_stats()
    block = torch.empty(3 << 20, dtype=torch.uint8, device="rgpu")
    assert api.memory_stats()["allocated_bytes.all.current"] == before + block.nbytes
    assert api.memory_reserved() >= before + block.nbytes
    del block
    assert api.memory_allocated() == before and api.max_memory_reserved() >= before + (3 << 20)
    free, total = torch.rgpu.mem_get_info()
    assert 0 < free <= total == torch.accelerator.get_memory_info()[1]


def test_the_summary_is_pytorchs_table_with_our_figures(own_server):
    block = torch.empty(300 << 10, dtype=torch.uint8, device="rgpu")
    row = next(line for line in torch.rgpu.memory_summary().splitlines() if "Allocated" in line)
    assert f"{block.nbytes} B" in row


def test_pinned_memory_and_non_blocking_copies_keep_their_values():
    source = torch.arange(5.0).pin_memory()
    there = source.to("rgpu", non_blocking=True)
    source.zero_()
    back = there.to("cpu", non_blocking=True)
    assert source.is_pinned() and back.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.values
def test_the_profiler_gives_each_operations_time_on_the_server_for_a_few_waits():
    x = torch.ones(500, 500, device="rgpu")
    activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
    with rig.counting() as added:
        with profile(activities=activities) as trace:
            for _ in range(30):
                (x @ x)[0, 0].neg()
        times = {event.key: event.self_device_time_total for event in trace.key_averages()}
    assert times["aten::mm"] > times["aten::neg"] > 0 and added["waits"] <= 3


@pytest.mark.slow
@pytest.mark.cpu_server
def test_backward_on_a_local_gpu_is_explained():
    source = """
        import torch, rgpu
        from torch._subclasses import FakeTensorMode
        from outboard.device.core import core
        core.alias_cuda(0)  # Aliases nothing, and gives a CPU build the guard that it lacks.
        with FakeTensorMode():  # Fake tensors stand in for the GPU. The assertion is PyTorch's own.
            x = torch.ones(2, device="cuda", requires_grad=True)
            (x * 2).sum().backward()
    """
    last_line = rig.python(source, CUDA_VISIBLE_DEVICES="").stderr.splitlines()[-1]
    assert "one accelerator in a process" in last_line and "separate processes" in last_line


@pytest.mark.cuda_server
def test_backward_on_a_real_local_gpu_is_explained():
    source = "import torch, rgpu; (torch.ones(2).cuda().requires_grad_() * 2).sum().backward()"
    assert "separate processes" in rig.python(source).stderr.splitlines()[-1]
