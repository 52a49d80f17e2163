"""Operations that meta kernels mispredict: one wait for a class of calls, and none for a shape."""

import pytest
import torch
import torch.nn.functional as F

import rgpu
import rig

UNLISTED = (
    "from outboard.server.listener import probe;"
    "probe.MISPREDICTED_ON_CPU.clear(); probe.MISPREDICTED_ON_CUDA.clear()"
)


def random(*shape, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def weight_norm(n, device):
    v, g = (random(*shape, device=device, dtype=torch.half) for shape in ((n, 5), (n, 1)))
    return torch._weight_norm_interface(v, g, 0)


def with_gradient(y, x):
    return y, *torch.autograd.grad(y.sum(), x)


def embedding_bag(n, device):
    table = random(9, 4, device=device)
    ids, starts = (torch.arange(n) % 9).int().to(device), torch.tensor([0, 2]).to(device)
    return F.embedding_bag(ids, table, starts)


def convolution(n, device):
    x = random(2, 3, n, n, device=device).to(memory_format=torch.channels_last).requires_grad_()
    return with_gradient(F.conv2d(x, random(4, 3, 3, 3, device=device)), x)


def batch_norm(n, device):
    x = random(2, 3, n, n, device=device).requires_grad_()
    return with_gradient(torch.nn.BatchNorm2d(3).to(device)(x).square(), x)


def log_sigmoid(n, device):
    x = random(n, 3, device=device).requires_grad_()
    return with_gradient(F.logsigmoid(x.T), x)


def largest(n, device):
    x = random(n, 3, device=device).clamp(max=0.5).requires_grad_()  # It has ties.
    return with_gradient(x.max() + x.min() + x.median(), x)


@pytest.mark.parametrize(
    "call", [weight_norm, embedding_bag, convolution, batch_norm, log_sigmoid, largest]
)
def test_a_new_shape_adds_no_wait(call):
    call(6, "rgpu")
    with rig.counting() as added:
        results = {n: call(n, "rgpu") for n in (7, 12, 33)}
    assert added["waits"] == 0
    for n, result in results.items():
        rig.assert_close(result, call(n, "cpu"))


@pytest.mark.slow
def test_one_that_is_not_listed_raises_once_and_is_then_learnt(connect):
    with rig.serving(command=rig.command_of(UNLISTED)) as server:
        connect(server.address)
        with pytest.raises(rgpu.RemoteError, match=r"_weight_norm_interface .*float32.*float16"):
            weight_norm(6, "rgpu")[1].cpu()
        rig.assert_close(weight_norm(6, "rgpu"), weight_norm(6, "cpu"))
        with rig.counting() as added:
            result = weight_norm(11, "rgpu")
        assert added["waits"] == 0
        rig.assert_close(result, weight_norm(11, "cpu"))
