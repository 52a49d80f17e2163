"""The random state of `torch.rgpu`.

Activation checkpointing saves and restores it in every layer, so neither may wait. A saved state
is a CPU tensor whose bytes follow from the server, and are put in it at its first other use.
"""

from collections.abc import Iterable
from typing import Any

import torch

from outboard.device import session
from outboard.device.api.devices import DeviceLike, device_count, index_of
from outboard.device.core import Snapshot, core
from outboard.pytorch import internals
from outboard.wire.plans import MAX_DEVICES


class LazyState(torch.Tensor):
    """A use that passes neither of these methods finds no memory, and raises."""

    snapshot: Snapshot

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        for leaf in internals.tree_leaves((arguments, keywords)):
            fill_state(leaf)
        return function(*arguments, **keywords or {})

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def fill_state(state: Any) -> None:
    """Make a lazy state into a plain tensor with its bytes."""
    if type(state) is LazyState:
        core.supply_bytes(state, session.value_of(state.snapshot.reply()))
        state.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(state).pop("snapshot", None)


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    generator = core.default_generator(index_of(device))
    size = session.current().device.generator_state_bytes
    with internals.without_torch_function(), internals.without_torch_dispatch():
        state = torch.Tensor._make_subclass(LazyState, torch.zeros(size, dtype=torch.uint8))
    core.withhold_bytes(state)
    state.snapshot = core.Snapshot(generator)
    return state


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    generator = core.default_generator(index_of(device))
    if not (type(new_state) is LazyState and new_state.snapshot.restore(generator)):
        generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    core.default_generator(core.current_index()).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(MAX_DEVICES):
        core.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    core.default_generator(core.current_index()).seed()


def seed_all() -> None:
    manual_seed_all(core.default_generator(0).seed())


def initial_seed() -> int:
    return core.default_generator(core.current_index()).initial_seed()
