"""A session's timing events."""

import itertools
import time
from typing import Any, NamedTuple, TypeAlias

from outboard.server.backends.base import Backend
from outboard.wire import messages

EventCommand: TypeAlias = messages.RecordEvent | messages.DropEvent | messages.TimeEvents
SavedEvents: TypeAlias = dict[int, tuple[int, float]]  # Each one's device, and its time.time().


class _Event(NamedTuple):
    device: int
    mark: Any
    earlier_ms: float = 0  # One from before the session was parked is this long before its mark.


class Events:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._events: dict[int, _Event] = {}  # In the order of their times.

    def perform(self, command: EventCommand) -> messages.Done | None:
        match command:
            case messages.RecordEvent():
                self._events.pop(command.event, None)
                self._events[command.event] = self._now(command.device)
            case messages.DropEvent():
                self._events.pop(command.event, None)
            case messages.TimeEvents():
                pairs = itertools.pairwise(self._events[event] for event in command.events)
                return messages.Done([self._elapsed_ms(*pair) for pair in pairs])
        return None

    def _now(self, device: int) -> _Event:
        return _Event(device, self._backend.record(device))

    def _elapsed_ms(self, start: _Event, end: _Event) -> float:
        return self._backend.elapsed_ms(start.mark, end.mark) + start.earlier_ms - end.earlier_ms

    def save(self) -> SavedEvents:
        """Each is timed against the next, since CUDA gives a long time with few digits."""
        saved: SavedEvents = {}
        later: dict[int, tuple[_Event, float]] = {}
        for number, event in reversed(self._events.items()):
            after, at = later.get(event.device) or (self._now(event.device), time.time())
            at -= self._elapsed_ms(event, after) / 1000
            saved[number], later[event.device] = (event.device, at), (event, at)
        return dict(reversed(saved.items()))

    def restore(self, saved: SavedEvents) -> None:
        marks = {device: self._backend.record(device) for device, _ in saved.values()}
        now = max([time.time(), *(at for _, at in saved.values())])
        for number, (device, at) in saved.items():
            self._events[number] = _Event(device, marks[device], 1000 * (now - at))
