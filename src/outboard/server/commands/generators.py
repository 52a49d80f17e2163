"""A session's random number generators."""

from typing import TypeAlias

import torch

from outboard.server.backends.base import Backend
from outboard.wire import messages

GeneratorCommand: TypeAlias = (
    messages.Seed
    | messages.CopyGenerator
    | messages.DropGenerator
    | messages.GetGeneratorState
    | messages.SetGeneratorState
)


class Generators(dict[int, torch.Generator]):
    def __init__(self, backend: Backend) -> None:
        super().__init__(enumerate(backend.default_generators))
        self._backend = backend

    def perform(self, command: GeneratorCommand) -> messages.Done | None:
        match command:
            case messages.Seed():
                self._made(command.generator, command.device).manual_seed(command.seed)
            case messages.CopyGenerator():
                state = self[command.source].get_state()
                self._made(command.target, command.device).set_state(state)
            case messages.DropGenerator():
                self.pop(command.generator, None)
            case messages.GetGeneratorState():
                return messages.Done(self[command.generator].get_state().numpy().tobytes())
            case messages.SetGeneratorState():
                return messages.Done(self._backend.restore(self[command.generator], command.state))
        return None

    def save(self) -> dict[int, tuple[int, bytes]]:
        """Return each one's device and state."""
        index_of = self._backend.devices.index
        return {n: (index_of(g.device), g.get_state().numpy().tobytes()) for n, g in self.items()}

    def restore(self, saved: dict[int, tuple[int, bytes]]) -> None:
        for number, (index, state) in saved.items():
            self._backend.restore(self._made(number, index), state)

    def _made(self, number: int, index: int) -> torch.Generator:
        if number not in self:
            self[number] = torch.Generator(self._backend.default_generators[index].device)
        return self[number]
