"""A step that fails late is skipped whole. The model then trains on as if it had never been."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

import late
import rgpu
import rig

STEPS = 6


class Averaging(nn.Module):
    """It replaces its buffer, where batch norm writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return x


class ByHand(torch.optim.Optimizer):
    """As research code does it: nothing is changed in place."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["speed"] = 0.9 * state.get("speed", 0) + weight.grad
            weight.data = weight.data - 0.1 / state["step"] * state["speed"]


class Derived(torch.optim.AdamW):
    """Once a plain AdamW exists, both steps run the hooks."""

    def __init__(self, weights):
        torch.optim.AdamW([torch.zeros(1)])
        super().__init__(weights, lr=0.1, eps=1e-3)

    def step(self):
        super().step()


class NoOptimizer:
    def __init__(self, weights):
        self.weights, self.state = list(weights), {}

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None

    def step(self):
        for weight in self.weights:
            weight.data.mul_(0.9).sub_(0.1 * weight.grad)


OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.1, eps=1e-3),
    "one_at_a_time": functools.partial(torch.optim.AdamW, lr=0.1, eps=1e-3, foreach=False),
    "fused": functools.partial(torch.optim.AdamW, lr=0.1, eps=1e-3, fused=True),
    "by_hand": ByHand,
    "derived": Derived,
    "none": NoOptimizer,
}


def make_model(device):
    torch.manual_seed(0)
    layers = nn.BatchNorm1d(4), Averaging(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)
    return nn.Sequential(*layers).to(device)


def batch(step, device, failing=()):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(device)
    if step in failing and device == "cpu":
        raise NotImplementedError("late::fail")
    return late.fail(x) if step in failing else x


def everything(model, optimizer):
    return model.state_dict(), [optimizer.state.get(weight) for weight in model.parameters()]


def train(device, name, failing, reads=True, wrap=lambda model: model):
    model, errors = make_model(device), []
    optimizer, run = OPTIMIZERS[name](model.parameters()), wrap(model)
    for step in range(STEPS):
        try:
            optimizer.zero_grad()
            loss = run(batch(step, device, failing)).square().mean()
            loss.backward()
            optimizer.step()
            if reads or step == STEPS - 1:
                loss.item()
        except NotImplementedError as error:
            errors.append(str(error))
    return everything(model, optimizer), errors


@pytest.mark.parametrize("failing", [[0], [1], [2, 3]])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_the_failed_step_had_not_been(name, failing):
    ours, errors = train("rgpu", name, failing)
    assert len(errors) == len(failing) and all("That step was skipped" in e for e in errors)
    rig.assert_close(ours, train("cpu", name, failing)[0])


@pytest.mark.parametrize("name", ["sgd", "none"])
def test_only_the_failed_steps_are_skipped_when_the_error_is_read_much_later(name):
    ours, [error] = train("rgpu", name, [1, 3], reads=False)
    assert name == "none" or "2 optimizer steps were skipped" in error
    rig.assert_close(ours, train("cpu", name, [1, 3])[0])


def test_a_failed_first_step_holds_every_step_until_it_is_read():
    (weights, states), [error] = train("rgpu", "adamw", [0], reads=False)
    assert f"{STEPS} optimizer steps were skipped" in error and not any(states)
    rig.assert_close(weights, make_model("cpu").state_dict())


def test_a_failure_adds_no_wait():
    train("rgpu", "adamw", [2])
    with rig.counting() as added:
        train("rgpu", "adamw", [2])
    assert added["waits"] == STEPS


def test_a_compiled_model_survives():
    def in_place_only(model):
        return nn.Sequential(model[0], *model[2:])

    def compiled(model):
        return torch.compile(in_place_only(model), backend=rgpu.compile_backend(compiler="eager"))

    ours = train("rgpu", "sgd", [3], wrap=compiled)[0]
    rig.assert_close(ours, train("cpu", "sgd", [3], wrap=in_place_only)[0])


def test_a_failure_in_backward_skips_the_weights_whose_gradients_were_ready_too():
    model = make_model("rgpu")
    optimizer, hidden = OPTIMIZERS["one_at_a_time"](model.parameters()), model[:3](batch(0, "rgpu"))
    before = copy.deepcopy(list(model.parameters()))
    hidden.register_hook(late.fail)
    model[3:](hidden).sum().backward()
    optimizer.step()
    with pytest.raises(rgpu.RemoteError, match="skipped"):
        torch.rgpu.synchronize()
    rig.assert_close(list(model.parameters()), before)


def test_gradients_that_an_error_spoiled_earlier_skip_their_step_and_say_so():
    model = make_model("rgpu")[2:]
    optimizer, before = OPTIMIZERS["adamw"](model.parameters()), copy.deepcopy(model)
    model(batch(0, "rgpu", [0])).sum().backward()
    with pytest.raises(rgpu.RemoteError):
        torch.rgpu.synchronize()
    model(batch(1, "rgpu")).sum().backward()  # It adds to them.
    optimizer.step()
    with pytest.raises(rgpu.RemoteError, match=r"(?s)late::fail.*That step was skipped"):
        torch.rgpu.synchronize()
    rig.assert_close(model.state_dict(), before.state_dict())


@pytest.mark.values
@pytest.mark.parametrize("name", ["sgd", "fused"])
def test_a_gradient_scaler_and_an_averaged_copy_survive(name):
    def run(device):
        model = make_model(device)
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer, scaler = OPTIMIZERS[name](model.parameters()), torch.amp.GradScaler(device)
        for step in range(STEPS):
            with contextlib.suppress(NotImplementedError):
                optimizer.zero_grad()
                loss = model(batch(step, device, [2])).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                for mine, theirs in zip(average.parameters(), model.parameters(), strict=True):
                    mine.lerp_(theirs.detach(), 0.5)
                loss.item()
        return everything(model, optimizer), average.state_dict(), scaler.get_scale()

    rig.assert_close(run("rgpu"), run("cpu"))


def test_a_checkpoint_that_is_loaded_after_an_unread_failure_counts():
    model, saved = make_model("rgpu"), make_model("rgpu").state_dict()
    saved["2.bias"].fill_(7)
    model(batch(0, "rgpu", [0]))
    model.load_state_dict(saved)
    with pytest.raises(rgpu.RemoteError):
        torch.rgpu.synchronize()
    assert rig.holds(model[2].bias, [7] * 4)


def test_a_replayed_step_on_a_failed_input_leaves_the_weights():
    weight, x = torch.ones(2, device="rgpu", requires_grad=True), torch.ones(2, device="rgpu")
    optimizer, graph = torch.optim.SGD([weight], lr=1), torch.rgpu.CUDAGraph()
    with torch.rgpu.graph(graph):
        (weight * x).sum().backward()
        optimizer.step()
    for fails in (False, True, False):
        ones = torch.ones(2, device="rgpu")
        x.copy_(late.fail(ones) if fails else ones)
        graph.replay()
    with pytest.raises(rgpu.RemoteError, match="skipped"):
        torch.rgpu.synchronize()
    assert rig.holds(weight, [-1, -1])
