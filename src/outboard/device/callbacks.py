"""Everything in Python that the native core calls, by these names."""

import functools

from outboard.device.api.devices import translate_call
from outboard.device.api.lazy_numbers import with_values
from outboard.device.api.memory import mem_get_info as free_and_total
from outboard.device.api.memory import memory_figures
from outboard.device.api.rng import fill_state
from outboard.device.compiling import segments
from outboard.device.distributed import collectives
from outboard.device.kernels import overrides
from outboard.device.kernels.attention import ask_attention, attention_examples
from outboard.device.patches.weights import is_parameter
from outboard.device.planning import planner
from outboard.device.session import (
    await_link,
    configure,
    key_if_cached,
    opening,
    pack_piece,
    value_of,
)
from outboard.device.session.failures import (
    owner_of,
    raise_failure,
    raise_not_capturable,
    raise_session_lost,
)
from outboard.device.triton import definitions
from outboard.wire.own_operations import COLLECTIVE, GRAPH, KERNEL

__all__ = [
    "ask_attention",
    "attention_examples",
    "await_link",
    "configure",
    "connect",
    "fill_state",
    "free_and_total",
    "is_parameter",
    "key_if_cached",
    "memory_figures",
    "owner_of",
    "pack_piece",
    "raise_failure",
    "raise_not_capturable",
    "raise_session_lost",
    "resolve",
    "translate_call",
    "value_of",
    "with_values",
]

OWN_PLANNERS = {
    GRAPH.name: segments.plan,
    KERNEL.name: definitions.plan,
    COLLECTIVE.name: collectives.plan,
}

connect = functools.partial(opening.open_session, overrides.register_for)
resolve = functools.partial(planner.resolve, OWN_PLANNERS)
