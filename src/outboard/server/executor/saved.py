"""All that an executor holds, as data. A field that is missing here is lost by parking."""

from collections.abc import Iterable

from outboard.server.commands.events import SavedEvents
from outboard.server.commands.tuning import SavedTuning
from outboard.server.executor.captures import SavedCapture
from outboard.server.executor.holding import SavedHold
from outboard.server.executor.plan import Plan, SavedPlan
from outboard.server.memory.saving import SavedStorage, SavedViews
from outboard.server.memory.storages import Slots
from outboard.server.operations.compiled import SavedGraph
from outboard.wire import kernels, messages
from outboard.wire.groups import JoinGroup
from outboard.wire.plans import Record

_RNN, _RESERVE = "aten::_cudnn_rnn", 3  # Its position among the results.
RESERVE_LOST = messages.Failure(
    0,
    _RNN,
    "RuntimeError",
    "the session moved to another model of GPU between this RNN's forward and its backward, and "
    "cuDNN's notes for that do not carry over. Run the step again.",
)


class SavedExecutor(Record, frozen=True, kw_only=True):
    last_command: int
    slots: dict[int, SavedViews]
    pinned: dict[int, SavedViews]
    pins: dict[int, int]
    held: dict[int, list[SavedViews]]
    storages: list[SavedStorage]
    reserves: list[int]
    plans: dict[int, SavedPlan]
    captures: dict[int, SavedCapture]
    graphs: tuple[dict[int, SavedGraph], float]
    groups: list[JoinGroup]  # Only those of one rank can be parked.
    triton: list[kernels.DefineFunction | kernels.DefineLaunch]
    generators: dict[int, tuple[int, bytes]]
    events: SavedEvents
    hold: SavedHold
    settings: messages.Configure | None
    tuning: SavedTuning
    moves_seeds: bool


def find_reserves(slots: Slots, plans: Iterable[Plan]) -> list[int]:
    """Return the slots that hold what an RNN keeps for its backward, in a form of cuDNN's own."""
    layouts = {plan.layouts[_RESERVE] for plan in plans if plan.operation.name == _RNN}
    layouts = {layout for layout in layouts if layout.span_bytes}
    return [slot for slot, views in slots.items() if not layouts.isdisjoint(views)]
