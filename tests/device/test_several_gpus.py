import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import rig

pytestmark = pytest.mark.two_devices


def test_the_servers_devices_are_counted_and_no_other_exists():
    count = rig.device_count()
    assert torch.rgpu.device_count() == torch.accelerator.device_count() == count
    for mistake in (
        lambda: torch.ones(1, device=f"rgpu:{count}"),
        lambda: torch.empty(1, device=f"rgpu:{count}"),
        lambda: torch.ones(1).to(f"rgpu:{count}0"),
        lambda: torch.rgpu.set_device(count),
    ):
        with pytest.raises((RuntimeError, ValueError), match=f"There is no device rgpu:{count}"):
            mistake()
    assert torch.rgpu.current_device() == 0


def test_a_copy_between_devices_stays_on_the_server():
    first = torch.arange(100_000.0, device="rgpu:0")
    with rig.counting() as added:
        second = first.to("rgpu:1")
        first.zero_()
    assert added["waits"] == 0 and second.device == torch.device("rgpu:1")
    with rig.counting() as added:
        assert rig.holds(second.sum(dtype=torch.float64), sum(range(100_000)))
    assert added["bytes_in"] + added["bytes_out"] < 2000


def test_results_stay_on_their_device():
    x = torch.arange(4.0, device="rgpu:1")
    made = [x + 1, x.new_ones(2), torch.empty_like(x), x[[0, 1]], copy.deepcopy(x)]
    made += [x.sort()[1], x.clone().resize_(9), x.clone().set_()]
    with rig.reading_zeros():  # These read their sizes from the device.
        made += [x.nonzero(), x.to_sparse().to_dense()]
    assert {tensor.device.index for tensor in made} == {1}
    assert torch.ones_like(x, device="rgpu:0").device.index == 0


def test_mixing_devices_is_an_error_at_the_call():
    first, second = (torch.ones(2, device=f"rgpu:{n}") for n in range(2))
    for mistake in (torch.add, lambda a, b: torch.cat([a, b]), lambda a, b: torch.neg(a, out=b)):
        with pytest.raises(RuntimeError, match="two devices, rgpu:0 and rgpu:1"):
            mistake(first, second)


def test_a_foreach_operation_may_span_devices():
    tensors = [torch.ones(2, device=device) for device in ("rgpu:0", "rgpu:1", "cpu")]
    torch._foreach_mul_(tensors, 3)
    torch._foreach_copy_(tensors[:1], [torch.zeros(2)])
    assert all(map(rig.holds, tensors, [[0, 0], [3, 3], [3, 3]]))


def test_the_current_device_is_each_threads_own():
    seen = []
    with torch.rgpu.device(1):
        assert torch.ones(1, device="rgpu").device.index == torch.ones(1).rgpu().device.index == 1
        thread = threading.Thread(target=lambda: seen.append(torch.rgpu.current_device()))
        thread.start()
        thread.join()
    assert seen == [0] and torch.ones(1, device="rgpu").device.index == 0


def test_a_model_split_across_two_trains_as_on_the_cpu():
    def train(devices):
        torch.manual_seed(0)
        first, second = (nn.Linear(4, 4).to(device) for device in devices)
        parameters = [*first.parameters(), *second.parameters()]
        optimizer, x = torch.optim.AdamW(parameters, lr=0.1), torch.randn(8, 4).to(devices[0])
        for _ in range(4):
            with rig.counting() as added:
                optimizer.zero_grad()
                second(first(x).tanh().to(devices[1])).square().mean().backward()
                nn.utils.clip_grad_norm_(parameters, 0.1)
                optimizer.step()
        assert added["waits"] == 0
        return [parameter.cpu() for parameter in parameters]

    rig.assert_close(train(("rgpu:0", "rgpu:1")), train(("cpu", "cpu")))


def test_each_device_has_its_own_random_numbers_and_memory_figures():
    rig.assert_close(torch.rand(5, device="rgpu:0"), torch.rand(5, device="rgpu:1"))
    x = torch.ones(1 << 18, device="rgpu:1", requires_grad=True)
    out = checkpoint(F.dropout, x, use_reentrant=False)
    out.sum().backward()
    rig.assert_close(x.grad, out)
    before = [torch.rgpu.memory_allocated(n) for n in range(2)]
    block = torch.empty(1024, dtype=torch.uint8, device="rgpu:1")
    assert [torch.rgpu.memory_allocated(n) for n in range(2)] == [before[0], before[1] + len(block)]


def test_a_checkpoint_remembers_the_device(tmp_path):
    torch.save(torch.ones(2, device="rgpu:1"), tmp_path / "x.pt")
    assert torch.load(tmp_path / "x.pt").device == torch.device("rgpu:1")
