"""In evaluation, nn.TransformerEncoder puts zeros at padded positions, as it does on CUDA."""

import copy

import pytest
import torch
from torch import nn

import rig

POSITIONS = torch.arange(6)
PADDINGS = {
    "right": torch.tensor([[6], [4], [2]]) <= POSITIONS,
    "all_short": torch.tensor([[5], [0], [2]]) <= POSITIONS,
    "left": torch.tensor([[0], [2], [4]]) > POSITIONS,
}


def hooked(encoder):
    encoder.layers[1].linear1.register_forward_hook(lambda module, x, y: y * 2)
    return encoder


@pytest.mark.values
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [lambda encoder: encoder, hooked, torch.jit.script])
@pytest.mark.parametrize("options", [{}, {"norm": nn.LayerNorm(16)}, {"mask_check": False}])
@pytest.mark.parametrize("padding", PADDINGS)
def test_the_result_is_the_cpus(padding, options, change, mode):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
    encoder, x = nn.TransformerEncoder(layer, 2, **options).eval(), torch.randn(3, 6, 16)
    for weight in encoder.parameters():
        weight.data.normal_(0, 0.3)

    def run(device):
        model = change(copy.deepcopy(encoder).to(device))
        with mode():
            return model(x.to(device), src_key_padding_mask=PADDINGS[padding].to(device))

    ours = run("rgpu")
    assert type(ours) is torch.Tensor
    rig.assert_close(ours, run("cpu"), rtol=1e-3, atol=1e-4)
