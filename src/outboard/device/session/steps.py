"""Remember the optimizers' recent steps, to undo on this machine those that the server skipped."""

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from outboard.wire.messages import Skipped

MAX_REMEMBERED_STEPS = 4096  # More than the client can run ahead of the server.


@dataclass(frozen=True, eq=False)
class Step:
    last_command: int
    stepped: list[Any]  # The parameters that had gradients.
    started: list[Any]  # The parameters whose optimizer state this step made.


class OptimizerRecord:
    """What is known of one optimizer."""

    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=MAX_REMEMBERED_STEPS)
        self.marked: tuple[int, ...] = ()  # Changes when it may have tensors that are not marked.
        self.started_before = 0
        self.is_recorded = False  # Whether the step that began last is in `steps`.
        self.replaceable: dict[tuple[int, Any], torch.Tensor] = {}


class Steps:
    def __init__(self) -> None:
        self.optimizers = weakref.WeakKeyDictionary[Any, OptimizerRecord]()
        self.unscaled_at = weakref.WeakKeyDictionary[Any, int]()  # Each GradScaler's last command.

    def take_back(self, first_failed: int, skips: Sequence[Skipped]) -> int:
        """Undo what skipped steps did on this machine. Return the most that one optimizer lost."""
        for scaler, command in list(self.unscaled_at.items()):
            if command >= first_failed:  # On a local GPU, it would not have got that far.
                scaler._per_optimizer_states.clear()
        most = 0
        for optimizer, record in list(self.optimizers.items()):
            skipped = [step for step in record.steps if _was_skipped(step, skips)]
            most = max(most, len(skipped))
            for step in skipped:
                record.steps.remove(step)
                _take_back_step(optimizer.state, step)
        return most


def _was_skipped(step: Step, skips: Sequence[Skipped]) -> bool:
    last = step.last_command
    return any(s.first_command <= last and last < (s.end_command or last + 1) for s in skips)


def _take_back_step(states: dict[Any, Any], step: Step) -> None:
    for weight in step.stepped:
        count = states.get(weight, {}).get("step")
        is_here = isinstance(count, int | float) or (torch.is_tensor(count) and count.is_cpu)
        if weight.device.type == "rgpu" and is_here:
            states[weight]["step"] = count - 1
    for weight in step.started:
        if torch.is_tensor(weight) and weight.device.type == "rgpu":
            states.pop(weight, None)
