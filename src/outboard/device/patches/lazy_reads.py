"""Under --lazy-reads, make `.item()` lazy, and help the code that takes only real numbers."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from outboard import settings
from outboard.device.api.lazy_numbers import LazyNumber, is_lazy, lazy_number, with_values
from outboard.device.core import core
from outboard.device.session.failures import Owner, owner_of
from outboard.imports import when_imported
from outboard.pytorch import internals, patching

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_IS_FLOAT = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), True),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), False),
}
_owner_of = functools.lru_cache(4096)(owner_of)


def _lazily(read: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's own code, compiled code and a subclass get a real number."""

    @functools.wraps(read)
    def item(tensor: torch.Tensor) -> Any:
        caller = sys._getframe().f_back
        if (
            type(tensor) in _PLAIN_TENSORS
            and core.is_plainly_readable(tensor)
            and tensor.numel() == 1
            and tensor.dtype in _IS_FLOAT
            and caller is not None
            and _owner_of(caller.f_code.co_filename) != Owner.FRAMEWORK
            and not internals.dynamo_callback()
            and (fetch := core.fetch(tensor))
        ):
            return lazy_number(fetch, _IS_FLOAT[tensor.dtype])
        return read(tensor)

    return item


def _encoding_values(iterencode: Callable[..., Any]) -> Callable[..., Any]:
    """An encoder's own `default`, such as `str`, must never see a lazy number."""

    @functools.wraps(iterencode)
    def encode_values(encoder: Any, o: Any, *arguments: Any, **keywords: Any) -> Any:
        twin = copy.copy(encoder)
        twin.default = lambda other: with_values(encoder.default(other))
        return iterencode(twin, with_values(o), *arguments, **keywords)

    return encode_values


def _coercing_plain_types(coerce: Callable[..., type]) -> Callable[..., type]:
    return lambda *kinds: coerce(*(getattr(kind, "plain_type", kind) for kind in kinds))


def _teach_yaml() -> None:
    """It goes by exact types, and would write a tag that `safe_load` refuses."""
    module = sys.modules["yaml.representer"]
    for representer in (module.SafeRepresenter, module.Representer):
        representer.add_multi_representer(
            LazyNumber, lambda dumper, number: dumper.represent_data(number.value())
        )


def _saving_values(save: Callable[..., Any]) -> Callable[..., Any]:
    """A lazy number is pickled as a call of `float`, which `torch.load` refuses by default."""
    return functools.wraps(save)(lambda thing, *rest: save(with_values(thing), *rest))


def _breaking_the_graph(wrap: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would take a lazy number for a subclass of float, and its value for a constant."""

    def wrap_unless_lazy(builder: Any, value: Any) -> Any:
        if is_lazy(value):
            raise internals.DynamoUnsupported("Pass float(x) to compiled code under --lazy-reads.")
        return wrap(builder, value)

    return wrap_unless_lazy


def install() -> None:
    if not settings.LAZY_READS.read():
        return
    patching.wrap("torch:Tensor.item", _lazily)
    core.accept_lazy_numbers()
    patching.wrap("json:JSONEncoder.iterencode", _encoding_values)
    when_imported("statistics", lambda: patching.wrap("statistics:_coerce", _coercing_plain_types))
    when_imported("yaml.representer", _teach_yaml)
    for name in ("_save", "_legacy_save"):
        patching.wrap(f"torch.serialization:{name}", _saving_values)
    builder = "torch._dynamo.variables.builder:VariableBuilder._wrap"
    when_imported(internals.DYNAMO, lambda: patching.wrap(builder, _breaking_the_graph))
