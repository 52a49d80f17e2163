"""Keep a failed step away from the model's state: its weights, buffers and optimizer state.

On a local GPU an error stops the program before its next line. Here the rest of the step is on its
way already. So a failure starts a *hold*, in which every change to that state is skipped. The hold
ends when the program has raised the failure, or else when its next step begins.
"""

from collections.abc import Callable

from outboard.server.memory.storages import Poisoned
from outboard.wire.messages import Failure, Skipped
from outboard.wire.own_operations import UNGUARDED
from outboard.wire.plans import Operation, Phase, State

SavedHold = tuple[Failure | None, int | None, bool, bool]


def state_changed_by(operation: Operation) -> int:
    return max(operation.states or b"", default=State.NONE)


def is_spared(operation: Operation, nth: int) -> bool:
    """Whether the nth tensor is state. All that is written along with a parameter counts."""
    states = operation.states or b""
    is_update = State.PARAMETER in states and operation.name not in UNGUARDED
    return is_update or any(states[nth : nth + 1])


class Hold:
    def __init__(self, report: Callable[[Skipped], None]) -> None:
        self._report = report
        self.end()

    def end(self) -> None:
        self.failure: Failure | None = None
        self._first_skipped: int | None = None
        self._is_step_over = self._lasts_until_raised = False

    def save(self) -> SavedHold:
        return self.failure, self._first_skipped, self._is_step_over, self._lasts_until_raised

    def restore(self, saved: SavedHold) -> None:
        self.failure, self._first_skipped, self._is_step_over, self._lasts_until_raised = saved

    def begin(self, failure: Failure) -> None:
        """For a failure that has just happened."""
        self.failure, self._is_step_over = self.failure or failure, False

    def note_poison(self, failure: Failure, phase: int) -> None:
        """A backward that meets an old failure spoils gradients, so its step is skipped too."""
        if self.failure is None and phase == Phase.BACKWARD:
            self.failure, self._is_step_over = failure, True

    def admit(self, number: int, phase: int, changes_state: bool) -> None:
        """Call this before each command of a hold. It raises if that one is to be skipped."""
        if self.failure is None:
            return
        if phase == Phase.FORWARD and self._is_step_over and not self._lasts_until_raised:
            if self._first_skipped is not None:
                self._report(Skipped(self.failure, self._first_skipped, number))
            self.end()
        elif changes_state:
            raise Poisoned(self.failure)

    def note_skipped(self, failure: Failure, number: int, state: int) -> None:
        self.failure = self.failure or failure
        self._is_step_over |= state == State.PARAMETER
        if self._first_skipped is None:
            self._first_skipped = number
            self._report(Skipped(self.failure, number))

    def note_first_step(self) -> None:
        """A skipped step has made the optimizer's state, which only the client can take back."""
        self._lasts_until_raised = self.failure is not None
