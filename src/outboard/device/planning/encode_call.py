"""Describe a call's arguments in the forms of wire/graphs.py."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from outboard.device.planning.traits import traits_of
from outboard.errors import ON_HOST
from outboard.wire import graphs


class Unsendable(NotImplementedError):
    pass


def describe_call(
    op: Any,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    refer: Callable[[Any], graphs.Value],
) -> graphs.Node:
    """`refer` describes each tensor, or each node of a graph. A device is the call's own."""
    name = op.name()
    given = tuple(describe_value(value, refer, name) for value in arguments)
    named = {key: describe_value(value, refer, name) for key, value in keywords.items()}
    return graphs.Node(name, traits_of(name).digest, given, named)


def describe_value(value: Any, refer: Callable[[Any], graphs.Value], name: str) -> graphs.Value:
    if isinstance(value, torch.Tensor | torch.fx.Node):
        return refer(value)
    if isinstance(value, list | tuple):
        return graphs.Items(tuple(describe_value(item, refer, name) for item in value))
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return graphs.Named(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return graphs.CallDevice()
    if value is None or type(value) in (bool, int, float, complex, str):
        return graphs.Plain(value)
    raise Unsendable(
        f"rgpu cannot send {name} an argument of type {type(value).__name__}. "
        f"Run that operation on the CPU. {ON_HOST}"
    )
