"""Everything in Python that the native core calls, by these names."""

from outboard.device.attention import ask_attention, attention_examples
from outboard.device.captures import raise_not_capturable
from outboard.device.failures import owner_of, raise_failure, raise_session_lost
from outboard.device.gpus import translate_call
from outboard.device.memory import mem_get_info as free_and_total
from outboard.device.memory import memory_figures
from outboard.device.planner import resolve
from outboard.device.rng import fill_state
from outboard.device.session import configure, key_if_cached, value_of
from outboard.device.session import current as connect
from outboard.device.weights import is_parameter

__all__ = [
    "ask_attention",
    "attention_examples",
    "configure",
    "connect",
    "fill_state",
    "free_and_total",
    "is_parameter",
    "key_if_cached",
    "memory_figures",
    "owner_of",
    "raise_failure",
    "raise_not_capturable",
    "raise_session_lost",
    "resolve",
    "translate_call",
    "value_of",
]
