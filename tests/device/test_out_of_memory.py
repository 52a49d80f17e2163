"""Running out of memory is an error at the call, and the weights come through it."""

import copy

import pytest
import torch
from torch import nn

import rgpu
import rig

LIMIT_BYTES = 200 << 20


@pytest.fixture(scope="module")
def small_server():
    total_bytes = torch.rgpu.get_device_properties().total_memory
    with rig.serving("--memory-fraction", str(LIMIT_BYTES / total_bytes)) as server:
        yield server


@pytest.fixture(autouse=True)
def small_session(small_server, connect):
    connect(small_server.address)


MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 1)),
        (8,),
        1 << 16,
    ),
    "convnet": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(True), nn.Conv2d(32, 1, 3)
        ),
        (1, 32, 32),
        1 << 12,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_halving_the_batch_finds_a_size_that_fits_with_the_weights_unharmed(name):
    make, shape, batch = MODELS[name]
    reference = make()
    model = copy.deepcopy(reference).to("rgpu")
    data, failures = torch.randn(batch, *shape), []

    def step(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    while True:
        try:
            step(model, data[:batch].to("rgpu"))  # It reads nothing, as a finder's trial need not.
            break
        except torch.OutOfMemoryError as error:
            failures.append((isinstance(error, rgpu.RemoteError), *error.args))
        batch //= 2
    assert len(failures) >= 2
    for is_remote, text in failures:
        assert is_remote and "CUDA out of memory." in text and f"{__file__}:" in text
    step(reference, data[:batch])
    rig.assert_close(*(list(m.parameters()) for m in (model, reference)))
    assert all(rig.holds(buffer.isfinite().all(), True) for buffer in model.buffers())


def test_a_workspace_that_does_not_fit_is_raised_before_the_optimizer_writes():
    weight = torch.ones(1, device="rgpu", requires_grad=True)
    ballast = torch.zeros(LIMIT_BYTES * 6 // 10, dtype=torch.uint8, device="rgpu")
    with pytest.raises(torch.OutOfMemoryError, match="aten::sum"):
        (weight * ballast.sum()).backward()  # The kernel first copies all of it to 64 bits.
        torch.optim.SGD([weight], lr=1).step()
    assert rig.holds(weight, [1])


def test_steps_that_repeat_a_peak_near_the_limit_never_wait():
    weight = torch.ones(1, device="rgpu", requires_grad=True)
    ballast = torch.zeros(LIMIT_BYTES * 8 // 10, dtype=torch.uint8, device="rgpu")
    optimizer, losses = torch.optim.Adam([weight]), []
    for number in range(20):
        with rig.counting() as added:
            losses.append((weight * ballast[:1000]).sum())
            losses[-1].backward()
            optimizer.step()
        assert number == 0 or added["waits"] == 0


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: x.new_empty(LIMIT_BYTES),
        lambda x: x.resize_(LIMIT_BYTES),
        lambda x: torch.ones(LIMIT_BYTES, out=x),
        lambda x: x.expand(LIMIT_BYTES) + 1,
    ],
)
def test_an_allocation_over_the_limit_raises_at_the_call(allocate):
    x = torch.ones(1, device="rgpu")
    with pytest.raises(torch.OutOfMemoryError):
        allocate(x)
    assert rig.holds(x, [1])


def test_a_fraction_never_raises_the_servers_limit():
    torch.rgpu.set_per_process_memory_fraction(1.0)
    assert torch.rgpu.get_per_process_memory_fraction() < 1
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * LIMIT_BYTES, dtype=torch.uint8, device="rgpu")
