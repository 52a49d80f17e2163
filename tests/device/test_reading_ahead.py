"""Printing, saving and moving a model make a few waits, however many elements or tensors."""

import io

import pytest
import torch
from torch import nn

import rig
from outboard.device.patches import reading_ahead

SHAPES = [(), (0, 3), (8, 8), (1001,), (7, 200), (40, 40, 40), (6, 6, 6, 6), (8, 1, 300)]


def unknown(host):
    """The same tensor on the device, where the client has no copy of it."""
    return torch.cat([host.flatten().to("rgpu")] * 2)[: host.numel()].view(host.shape)


@pytest.mark.values
@pytest.mark.parametrize("options", [{}, {"edgeitems": 1, "threshold": 5}, {"profile": "full"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64])
def test_a_tensor_prints_as_on_the_cpu_in_one_wait(dtype, options):
    def elements(tensor):
        text = "".join(repr(tensor).split())
        return text.replace(",device='rgpu:0'", "").replace(",dtype=torch.complex64", "")

    with torch._tensor_str.printoptions(**options):
        for shape in SHAPES[: 5 if "profile" in options else None]:
            host = (torch.randn(shape) * 100).to(dtype)
            for view in (lambda x: x, lambda x: x.transpose(0, -1).conj()):
                x = view(unknown(host))
                with rig.counting() as added:
                    printed = elements(x)
                assert printed == elements(view(host))
                assert added["waits"] <= 1
                assert added["download_bytes"] < 30_000 or "profile" in options


def trained_model():
    layers = [layer for _ in range(20) for layer in (nn.Linear(40, 40), nn.BatchNorm1d(40))]
    model = nn.Sequential(*layers).to("rgpu")
    model[2].weight = model[0].weight
    model(torch.randn(4, 40, device="rgpu")).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    expected = {name: tensor.clone().cpu() for name, tensor in model.state_dict().items()}
    return model, expected


@pytest.mark.parametrize("window_bytes", [reading_ahead.WINDOW_BYTES, 20_000])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_save_asks_for_its_tensors_at_once(monkeypatch, window_bytes, is_zip):
    monkeypatch.setattr(reading_ahead, "WINDOW_BYTES", window_bytes)
    (model, expected), file = trained_model(), io.BytesIO()
    with rig.counting() as added:
        torch.save(model.state_dict(), file, _use_new_zipfile_serialization=is_zip)
    assert added["waits"] <= 5 or (not is_zip and window_bytes == 20_000)
    file.seek(0)
    rig.assert_close(dict(torch.load(file, map_location="cpu")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("move", [nn.Module.cpu, lambda model: model.to("cpu", torch.float64)])
def test_a_model_comes_home_at_once_with_its_gradients(move):
    model, expected = trained_model()
    gradient = model[-2].weight.grad.clone().cpu()
    with rig.counting() as added:
        move(model)
    assert added["waits"] <= 5 and model[2].weight is model[0].weight
    found = dict(model.state_dict()), model[-2].weight.grad
    rig.assert_close(found, (expected, gradient), rtol=0, atol=0, check_dtype=False)


def test_a_move_on_the_device_downloads_nothing():
    model, _ = trained_model()
    with rig.counting() as added:
        model.half().to("rgpu")
    assert added["download_bytes"] == 0


@pytest.mark.values
def test_a_tensor_that_changes_after_it_was_asked_for_is_read_again():
    model = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50)).to("rgpu")

    def move_and_change_the_last(tensor):
        if tensor is model[1].weight:
            tensor.data.fill_(3)
        return tensor.cpu()

    model._apply(move_and_change_the_last)
    assert model[1].weight.unique().tolist() == [3]


def test_a_new_image_size_makes_no_wait():
    layers = [(nn.Conv2d(c, c + 1, 3, padding=1), nn.BatchNorm2d(c + 1)) for c in range(1, 6)]
    model = nn.Sequential(*sum(layers, ()), nn.MaxPool2d(2)).to("rgpu")
    for width in range(8, 14):
        with rig.counting() as added:
            model(torch.randn(2, 1, 8, width, device="rgpu")).sum().backward()
    assert added["waits"] == 0
