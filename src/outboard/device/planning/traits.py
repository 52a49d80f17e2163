"""What the planner must know of an operation, including what its schema does not say."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from outboard.pytorch import internals
from outboard.wire.own_operations import OWN_OPERATIONS
from outboard.wire.plans import base_name_of, schema_digest

# Operations that raise or size their results by the data, but lack PyTorch's tag for that.
_ALWAYS_WAIT = {
    "aten::_linalg_check_errors",
    "aten::_padded_dense_to_jagged_forward",
    *(row.name for row in OWN_OPERATIONS.values() if row.waits),
}
# Operations that write their first argument without reading it.
_FILLS = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_"),
    *("random_", "uniform_"),
}
# Batch norm updates these in training, whatever its schema says.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# The position of the first auxiliary output: one that only the kernel's own backward reads.
_FIRST_AUXILIARIES = {
    **{f"_scaled_dot_product_{kind}_attention": 1 for kind in ("cudnn", "efficient", "flash")},
    **{f"_{kind}_attention_forward": 1 for kind in ("cudnn", "efficient", "flash")},
    "cudnn_batch_norm": 3,
}


@dataclass(frozen=True)
class Traits:
    name: str
    base_name: str  # Without the overload, and without the namespace if that is ATen.
    op: Any
    schema: torch.FunctionSchema
    digest: int
    keywords: tuple[str | None, ...]  # For each argument that can only be given by name.
    writes: tuple[int, ...]
    outs: tuple[int, ...]  # The written arguments that it may resize.
    statistics: tuple[int, ...]
    overwrites: bool
    first_auxiliary: int | None
    depends_on_data: bool
    takes_python_numbers: bool
    returned_arguments: tuple[int | None, ...]  # For each result, the argument that it is.

    def position_of(self, name: str) -> int | None:
        names = [argument.name for argument in self.schema.arguments]
        return names.index(name) if name in names else None


@functools.cache
def traits_of(name: str) -> Traits:
    qualified, _, overload = name.partition(".")
    namespace, _, base_name = qualified.partition("::")
    packet = getattr(getattr(torch.ops, namespace), base_name)
    op = getattr(packet, overload or "default")
    schema = op._schema
    base_name = base_name_of(name)
    arguments = list(enumerate(schema.arguments))
    writes = tuple(i for i, a in arguments if a.alias_info and a.alias_info.is_write)
    outs = tuple(i for i in writes if schema.arguments[i].kwarg_only)
    tags = {tag for other in packet.overloads() for tag in getattr(packet, other).tags}
    results = [str(result.type) for result in schema.returns]
    return Traits(
        name=name,
        base_name=base_name,
        op=op,
        schema=schema,
        digest=schema_digest(str(schema)),
        keywords=tuple(a.name if a.kwarg_only else None for _, a in arguments),
        writes=writes,
        outs=outs,
        statistics=tuple(
            i for i, a in arguments if a.name in _RUNNING_STATISTICS and _updates(base_name)
        ),
        overwrites=base_name in _FILLS or (namespace == "aten" and bool(outs) and outs == writes),
        first_auxiliary=_FIRST_AUXILIARIES.get(base_name),
        depends_on_data=qualified in _ALWAYS_WAIT
        or torch.Tag.dynamic_output_shape in tags
        or (bool(results) and not any("Tensor" in result for result in results)),
        takes_python_numbers=internals.takes_numbers_as_tensors(base_name),
        returned_arguments=tuple(_aliased_argument(schema, result) for result in schema.returns),
    )


def _updates(base_name: str) -> bool:
    return "::" not in base_name and not base_name.endswith(
        ("backward", "_no_training", "_no_update", "_functional")
    )


def _aliased_argument(schema: torch.FunctionSchema, result: Any) -> int | None:
    for position, argument in enumerate(schema.arguments if result.alias_info else ()):
        if argument.alias_info and argument.alias_info.before_set == result.alias_info.before_set:
            return position
    return None
