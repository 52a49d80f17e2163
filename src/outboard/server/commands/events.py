"""A session's timing events."""

import itertools
from typing import Any, TypeAlias

from outboard.server.backends.base import Backend
from outboard.wire import messages

EventCommand: TypeAlias = messages.RecordEvent | messages.DropEvent | messages.TimeEvents


class Events:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._marks: dict[int, Any] = {}

    def perform(self, command: EventCommand) -> messages.Done | None:
        match command:
            case messages.RecordEvent():
                self._marks[command.event] = self._backend.record(command.device)
            case messages.DropEvent():
                self._marks.pop(command.event, None)
            case messages.TimeEvents():
                pairs = itertools.pairwise(self._marks[event] for event in command.events)
                return messages.Done([self._backend.elapsed_ms(*pair) for pair in pairs])
        return None
