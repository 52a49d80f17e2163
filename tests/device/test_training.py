"""Whole models: the same numbers as on the CPU, with no waits and few messages."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rig import assert_close, counting, holds


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 8, num_layers=2, bidirectional=True)

    def forward(self, x):
        return self.rnn(x)[0]


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True),
    "convnet": lambda: nn.Sequential(
        nn.Conv1d(5, 4, 3, bias=False), nn.BatchNorm1d(4), nn.LogSigmoid(), nn.MaxPool1d(2)
    ),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, eps=1e-4),
    "fused": lambda parameters: torch.optim.AdamW(parameters, eps=1e-4, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


def trainer(model_name, optimizer_name, device):
    torch.manual_seed(0)
    model = MODELS[model_name]().to(device)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    resident, fresh = torch.randn(9, 3, 5, 8).to(device), torch.randn(9, 3, 5, 8)

    def step(number):
        loss = model(resident[number] + fresh[number].to(device)).sin().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        return loss.detach()

    return model, step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_training_matches_the_cpu_and_after_the_first_step_never_waits(model, optimizer):
    reference, step = trainer(model, optimizer, "cpu")
    expected = [step(number) for number in range(6)]
    remote, step = trainer(model, optimizer, "rgpu")
    losses = [step(0)]
    with counting() as second:
        losses.append(step(1))
    with counting() as later:
        losses += [step(number) for number in range(2, 6)]
    assert second["waits"] == later["waits"] == later["plan_misses"] == 0
    assert_close((losses, remote.state_dict()), (expected, reference.state_dict()))


def test_an_optimizer_step_is_a_few_messages_however_many_parameters():
    parameters = [torch.ones(3, device="rgpu", requires_grad=True) for _ in range(100)]
    optimizer = torch.optim.AdamW(parameters)
    sum(parameters).sum().backward()
    optimizer.step()
    with counting() as added:
        optimizer.step()
    assert 0 < added["messages"] < 12


def test_a_small_operation_takes_at_most_16_bytes_with_its_free():
    x = torch.ones(4, device="rgpu")
    (x + x).cpu()
    with counting() as added:
        for _ in range(5000):
            x + x
        torch.rgpu.synchronize()
    assert added["bytes_out"] <= 16 * 5000


def test_decoding_waits_only_to_read_each_token():
    def decode(keys, tokens):
        for _ in range(tokens):
            new = F.scaled_dot_product_attention(keys[:, :, -1:], keys, keys) + 0.1
            keys = torch.cat([keys, new], dim=2)
            new.argmax().item()
        return keys

    start = torch.randn(1, 2, 2, 8)
    warm = decode(start.to("rgpu"), 1)
    with counting() as added:
        keys = decode(warm, 20)
    assert added["waits"] == 20
    assert_close(keys, decode(start, 21))


def test_evicted_plans_are_made_again():
    x = torch.ones(5000, device="rgpu")
    total = x[0] * 0
    for _ in range(2):
        with counting() as added:
            for size in range(1, 5001):
                total += x[:size].neg()[-1]
        assert added["plan_misses"] > 4096  # The cache holds 4,096.
    assert holds(total, -10_000)


def test_a_data_loader_with_workers_and_pinned_memory():
    torch.rgpu.synchronize()  # The workers fork from a process that has a session.
    loader = torch.utils.data.DataLoader(torch.arange(8), 2, num_workers=2, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert holds(sum(batch.to("rgpu", non_blocking=True) for batch in batches), [12, 16])
