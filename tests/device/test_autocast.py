import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rig

HALF, FLOAT = torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda wide, narrow: wide @ narrow, HALF),
        (lambda wide, narrow: torch.einsum("ab,bc", wide, wide), HALF),
        (lambda wide, narrow: F.conv1d(wide, wide[..., None], padding="same"), HALF),
        (lambda wide, narrow: torch.linalg.multi_dot([wide, narrow, wide]), HALF),
        (lambda wide, narrow: F.scaled_dot_product_attention(wide, narrow, wide), HALF),
        (lambda wide, narrow: narrow.exp(), FLOAT),
        (lambda wide, narrow: F.layer_norm(narrow, (4,)), FLOAT),
        (lambda wide, narrow: F.mse_loss(narrow, narrow), FLOAT),
        (lambda wide, narrow: narrow.softmax(0), FLOAT),
        (lambda wide, narrow: narrow.softmax(0, dtype=HALF), HALF),
        (lambda wide, narrow: narrow.sum(1), FLOAT),
        (lambda wide, narrow: narrow.long().sum(), torch.int64),
        (lambda wide, narrow: torch.ops.aten.norm.Scalar(narrow), FLOAT),
        (lambda wide, narrow: torch.dot(wide[0], narrow[0]), FLOAT),
        (lambda wide, narrow: torch.dot(narrow[0], narrow[0]), HALF),
        (lambda wide, narrow: narrow.relu(), HALF),
        (lambda wide, narrow: wide.double() @ wide.double(), torch.float64),
        (lambda wide, narrow: wide.cpu() @ wide.cpu(), FLOAT),
    ],
)
def test_an_operation_gets_the_dtype_that_it_gets_on_cuda(call, dtype):
    wide = torch.rand(4, 4, device="rgpu")
    with torch.autocast("rgpu", dtype=HALF):
        assert call(wide, wide.to(HALF)).dtype == dtype


def test_values_and_gradients_are_those_of_casting_by_hand():
    layer, x = nn.Linear(8, 4).to("rgpu"), torch.randn(3, 8, device="rgpu")
    with torch.autocast("rgpu", dtype=HALF):
        automatic = layer(x).softmax(1)
    manual = F.linear(x.to(HALF), layer.weight.to(HALF), layer.bias.to(HALF)).float().softmax(1)
    gradients = [torch.autograd.grad(y[:, 0].sum(), layer.weight)[0] for y in (automatic, manual)]
    rig.assert_close((automatic, gradients[0]), (manual, gradients[1]), rtol=0, atol=0)
    assert gradients[0].dtype == FLOAT


def test_a_weight_is_cast_once_in_a_block():
    layer, x = nn.Linear(4, 4).to("rgpu"), torch.ones(2, 4, device="rgpu", dtype=torch.float16)
    with torch.autocast("rgpu"):
        layer(layer(x))
        with rig.counting() as added:
            layer(x)
    assert added["messages"] == 1


def test_probabilities_are_refused_as_on_cuda():
    x = torch.rand(3, device="rgpu")
    with torch.autocast("rgpu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


def test_code_that_names_cuda_sees_and_turns_off_ours():
    x = torch.ones(2, 2, device="rgpu")
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).to("rgpu").eval()
    with torch.autocast("rgpu", dtype=HALF), torch.no_grad():
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == HALF
        assert rig.holds(
            layer(torch.ones(1, 3, 8, device="rgpu", dtype=HALF)).isfinite().all(), True
        )
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == FLOAT
        assert (x @ x).dtype == HALF
    assert not torch.is_autocast_enabled() and (x @ x).dtype == FLOAT


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.values
def test_the_scaler_skips_a_step_that_overflows(fused):
    weight = nn.Parameter(torch.ones(2, 2, device="rgpu"))
    optimizer = torch.optim.SGD([weight], lr=0.25, fused=fused)
    scaler, seen = torch.amp.GradScaler("rgpu", init_scale=8.0), []
    for factor in (1.0, float("inf"), 1.0):
        optimizer.zero_grad()
        with torch.autocast("rgpu"):
            loss = (torch.eye(2, device="rgpu") @ weight).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight[0, 0].item(), scaler.get_scale()))
    assert seen == [(0.75, 8), (0.75, 4), (0.5, 4)]


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_trains_under_autocast(cell):
    layer, x = cell(4, 4, 2).to("rgpu"), torch.randn(5, 2, 4, device="rgpu")
    with torch.autocast("rgpu", dtype=HALF):
        output = layer(x)[0]
    output.sum().backward()
    rig.assert_close(output.float(), layer(x)[0], atol=0.03, rtol=0.03)
