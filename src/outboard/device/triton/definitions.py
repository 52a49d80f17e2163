"""What the server must be told before a launch, by number. This needs no Triton."""

import itertools
from dataclasses import dataclass

from outboard.device import session
from outboard.wire import kernels, plans

NOT_ON_DEVICE = "Pointer argument cannot be accessed from Triton (cpu tensor?)"  # Its own words.

numbers = itertools.count()


@dataclass(frozen=True)
class Definition:
    command: kernels.DefineFunction | kernels.DefineLaunch
    needs: list[int]


known: dict[int, Definition] = {}


def send(number: int) -> None:
    sent = session.current().server.defined_kernels
    if number not in sent:
        session.send(known[number].command)
        sent.add(number)
        for needed in known[number].needs:
            send(needed)


def plan(operation: plans.Operation) -> tuple[plans.Operation, tuple[plans.Output, ...]]:
    launch, *lists, _ = operation.arguments
    assert isinstance(launch, plans.Constant)
    parts = (item for each in lists if isinstance(each, plans.Tensors) for item in each.items)
    if any(isinstance(part, plans.HostScalar) for part in parts):
        raise ValueError(NOT_ON_DEVICE)
    send(launch.value)
    return operation, ()
