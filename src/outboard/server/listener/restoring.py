"""Whether this server can restore a parked session."""

import torch

from outboard import parked
from outboard.server.options import Options
from outboard.wire.handshake import Hello


def gpus_for(record: parked.Record, hello: Hello) -> tuple[int, ...]:
    """The program has seen how many it has, so it gets no more than it had."""
    return hello.gpus or tuple(range(record.gpus))


def obstacle(record: parked.Record, hello: Hello, options: Options) -> str:
    if record.torch != torch.__version__:
        return (
            f"It was parked by torch {record.torch}, and the server has {torch.__version__}. "
            "Start a server with the torch that parked it."
        )
    if record.code != options.code:
        return "It was parked by another release of outboard. Start a server of that release."
    needed, facts = max(gpus_for(record, hello), default=0) + 1, options.facts
    if record.device_type != facts.type or needed > len(facts.gpus):
        return (
            f"It needs {needed} {record.device_type} device(s), and the server offers "
            f"{len(facts.gpus)} {facts.type} device(s). Start a server that has them."
        )
    return ""
