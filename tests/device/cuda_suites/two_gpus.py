"""Written for two CUDA GPUs. test_alias.py runs it under `outboard run --gpus 2`."""

import copy

import torch
from torch import nn

from rig import assert_close


def test_tensors_go_to_the_gpu_that_is_named_or_current():
    x = torch.ones(1, device="cuda:1")
    assert torch.cuda.device_count() == 2 and x.device == torch.device("cuda:1")
    assert x.to("cuda:1") is x and x.cuda().device.index == 0
    with torch.cuda.device(1):
        assert torch.cuda.current_device() == 1 and x.cuda() is x
        assert torch.zeros(1, device="cuda").device.index == 1


def test_data_parallel_gives_the_gradients_of_one_model():
    reference, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    model = nn.DataParallel(copy.deepcopy(reference).cuda())
    seen = []
    model.module[1].register_forward_hook(
        lambda _, inputs, y: seen.append((y.device.index, len(y)))
    )
    for each in (reference, model):
        each(x).square().sum().backward()
    assert sorted(seen) == [(0, 3), (1, 2)]
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
