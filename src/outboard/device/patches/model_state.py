"""Find the tensors that a failed step must leave alone.

The server skips the step's changes to them: see server/executor/holding.py. The core knows a
parameter by its gradient. Buffers and optimizer state look like any other tensor, so they are
marked here.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from outboard.device import session
from outboard.device.core import core
from outboard.device.session.steps import OptimizerRecord, Step
from outboard.pytorch import patching
from outboard.wire.plans import State


def _is_watching() -> bool:
    return not torch.compiler.is_compiling() and core.has_session()


def _last_command() -> int:
    return session.current().server.link.last_work()


def _mark(values: Iterable[Any], state: State) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            core.mark_state(value, state)


def _tensors_of(states: Iterable[Any]) -> Iterator[tuple[tuple[int, Any], torch.Tensor]]:
    for state in states:
        for name, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                yield (id(state), name), value


def _before_step(optimizer: Any, *_: Any) -> None:
    if not _is_watching():
        return
    core.confirm_peak()  # Before the optimizer counts the step.
    records = session.current().steps.optimizers
    record = records.get(optimizer) or records.setdefault(optimizer, OptimizerRecord())
    state, groups = optimizer.state, optimizer.param_groups
    record.started_before, record.is_recorded = len(state), False
    if record.marked != (now := (id(state), len(state), len(groups))):
        record.marked = now
        _mark((weight for group in groups for weight in group["params"]), State.PARAMETER)
        _mark((tensor for _, tensor in _tensors_of(state.values())), State.OPTIMIZER)
    if not type(optimizer).__module__.startswith("torch.optim."):  # Those never replace state.
        record.replaceable = dict(_tensors_of(state.values()))


def _after_step(optimizer: Any, *_: Any) -> None:
    if not _is_watching() or (record := session.current().steps.optimizers.get(optimizer)) is None:
        return
    state = optimizer.state
    if record.replaceable:
        replaceable, record.replaceable = record.replaceable, {}
        for place, tensor in _tensors_of(state.values()):
            core.replace_state(tensor, replaceable.get(place, tensor))
            core.mark_state(tensor, State.OPTIMIZER)
    started = list(itertools.islice(state, record.started_before, None))
    for _, tensor in _tensors_of(state[weight] for weight in started):
        if tensor.device.type == "rgpu":
            core.note_first_step(tensor)
            break
    stepped = [weight for weight in state if getattr(weight, "grad", None) is not None]
    if record.is_recorded and record.steps:  # By `super().step()`, which ran the hooks too.
        record.steps.pop()
    record.steps.append(Step(_last_command(), stepped, started))
    record.is_recorded = True


def _on_buffer(module: Any, name: str, buffer: Any) -> None:
    if _is_watching() and isinstance(buffer, torch.Tensor):
        if isinstance(last := module._buffers.get(name), torch.Tensor):
            core.replace_state(buffer, last)
        core.mark_state(buffer, State.BUFFER)


def _on_parameter(module: Any, name: str, parameter: Any) -> None:
    if _is_watching():
        _mark([parameter], State.PARAMETER)


def _mark_module(module: Any) -> None:
    _mark(module._parameters.values(), State.PARAMETER)
    _mark(module._buffers.values(), State.BUFFER)


def _mark_scaler(scaler: Any) -> None:
    _mark((scaler._scale, scaler._growth_tracker), State.OPTIMIZER)
    session.current().steps.unscaled_at[scaler] = _last_command()


def follow(target: str, action: Callable[[Any], None]) -> None:
    """After each call of a method, while a session is open, call `action` with its object."""
    method = patching.original(target)

    @functools.wraps(method)
    def followed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if _is_watching():
            action(self)
        return result

    patching.put(target, followed)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch.nn.modules.module.register_module_buffer_registration_hook(_on_buffer)
    torch.nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    follow("torch.nn:Module._apply", _mark_module)
    follow("torch.nn:Module.__setstate__", _mark_module)
    follow("torch.amp:GradScaler._unscale_grads_", _mark_scaler)
