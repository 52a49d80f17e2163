"""Find the tensors that a failed step must leave alone, and take back its work on this machine.

The server skips the step's changes to them: see server/executor/holding.py. The core knows a
parameter by its gradient. Buffers and optimizer state look like any other tensor, so they are
marked here.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from outboard.device import session
from outboard.device.core import core
from outboard.wire.messages import Skipped
from outboard.wire.plans import State

MAX_REMEMBERED_STEPS = 4096  # More than the client can run ahead of the server.


@dataclass(frozen=True, eq=False)
class _Step:
    last_command: int
    stepped: list[Any]  # The parameters that had gradients.
    started: list[Any]  # Those whose state it made.


class _Watched:
    """What is known of one optimizer."""

    def __init__(self) -> None:
        self.steps: collections.deque[_Step] = collections.deque(maxlen=MAX_REMEMBERED_STEPS)
        self.marked: tuple[int, ...] = ()  # Changes when it may have tensors that are not marked.
        self.started_before = 0
        self.is_recorded = False  # Whether the step that began last is in `steps`.
        self.replaceable: dict[tuple[int, Any], torch.Tensor] = {}


_optimizers: "weakref.WeakKeyDictionary[Any, _Watched]" = weakref.WeakKeyDictionary()
_unscaled_at: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
session.on_connect.append(lambda _: _optimizers.clear())
session.on_connect.append(lambda _: _unscaled_at.clear())


def _is_watching() -> bool:
    return not torch.compiler.is_compiling() and core.has_session()


def _last_command() -> int:
    return session.current().link.last_work()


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
    watched = _optimizers.get(optimizer) or _optimizers.setdefault(optimizer, _Watched())
    state, groups = optimizer.state, optimizer.param_groups
    watched.started_before, watched.is_recorded = len(state), False
    if watched.marked != (now := (id(state), len(state), len(groups))):
        watched.marked = now
        _mark((weight for group in groups for weight in group["params"]), State.PARAMETER)
        _mark((tensor for _, tensor in _tensors_of(state.values())), State.OPTIMIZER)
    if not type(optimizer).__module__.startswith("torch.optim."):  # Those change it in place.
        watched.replaceable = dict(_tensors_of(state.values()))


def _after_step(optimizer: Any, *_: Any) -> None:
    if not _is_watching() or (watched := _optimizers.get(optimizer)) is None:
        return
    state = optimizer.state
    if watched.replaceable:
        replaceable, watched.replaceable = watched.replaceable, {}
        for place, tensor in _tensors_of(state.values()):
            core.succeed(tensor, replaceable.get(place, tensor))
            core.mark_state(tensor, State.OPTIMIZER)
    started = list(itertools.islice(state, watched.started_before, None))
    for _, tensor in _tensors_of(state[weight] for weight in started):
        if tensor.device.type == "rgpu":
            core.note_first_step(tensor)
            break
    stepped = [weight for weight in state if getattr(weight, "grad", None) is not None]
    if watched.is_recorded and watched.steps:  # By `super().step()`, which ran the hooks too.
        watched.steps.pop()
    watched.steps.append(_Step(_last_command(), stepped, started))
    watched.is_recorded = True


def take_back(first_failed: int, skips: Sequence[Skipped]) -> int:
    """Undo what skipped steps did on this machine. Return the most that one optimizer lost."""
    for scaler, command in list(_unscaled_at.items()):
        if command >= first_failed:  # On a local GPU, it would not have got that far.
            scaler._per_optimizer_states.clear()
    most = 0
    for optimizer, watched in list(_optimizers.items()):
        skipped = [step for step in watched.steps if _was_skipped(step, skips)]
        most = max(most, len(skipped))
        for step in skipped:
            watched.steps.remove(step)
            _take_back_step(optimizer.state, step)
    return most


def _was_skipped(step: _Step, skips: Sequence[Skipped]) -> bool:
    last = step.last_command
    return any(s.first_command <= last and last < (s.end_command or last + 1) for s in skips)


def _take_back_step(states: dict[Any, Any], step: _Step) -> None:
    for weight in step.stepped:
        count = states.get(weight, {}).get("step")
        is_here = isinstance(count, int | float) or (torch.is_tensor(count) and count.is_cpu)
        if weight.device.type == "rgpu" and is_here:
            states[weight]["step"] = count - 1
    for weight in step.started:
        if torch.is_tensor(weight) and weight.device.type == "rgpu":
            states.pop(weight, None)


def _on_buffer(module: Any, name: str, buffer: Any) -> None:
    if _is_watching() and isinstance(buffer, torch.Tensor):
        if isinstance(last := module._buffers.get(name), torch.Tensor):
            core.succeed(buffer, last)
        core.mark_state(buffer, State.BUFFER)


def _on_parameter(module: Any, name: str, parameter: Any) -> None:
    if _is_watching():
        _mark([parameter], State.PARAMETER)


def _mark_module(module: Any) -> None:
    _mark(module._parameters.values(), State.PARAMETER)
    _mark(module._buffers.values(), State.BUFFER)


def _mark_scaler(scaler: Any) -> None:
    _mark((scaler._scale, scaler._growth_tracker), State.OPTIMIZER)
    _unscaled_at[scaler] = _last_command()


def follow(owner: type, name: str, action: Callable[[Any], None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if _is_watching():
            action(self)
        return result

    setattr(owner, name, followed)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch.nn.modules.module.register_module_buffer_registration_hook(_on_buffer)
    torch.nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    follow(torch.nn.Module, "_apply", _mark_module)
    follow(torch.nn.Module, "__setstate__", _mark_module)
    follow(torch.amp.GradScaler, "_unscale_grads_", _mark_scaler)
