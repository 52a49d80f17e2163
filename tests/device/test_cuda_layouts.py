"""The client's predictions, against calls recorded on a real H200 with torch 2.11."""

import json

import pytest
import torch

from outboard.device.kernels.table import remote_operations
from outboard.device.planning import prediction
from outboard.device.planning.traits import traits_of
from outboard.server.listener.probe import MISPREDICTED_ON_CUDA
from outboard.wire import plans
from rig import ROOT

ENUMS = {"torch.strided": 0, "torch.contiguous_format": 0, "torch.preserve_format": 1}
ENUMS |= {"torch.channels_last": 2}
ENUMS |= {f"torch.{name}": number for number, name in enumerate(plans.DTYPE_NAMES)}


def argument_of(value):
    if isinstance(value, dict):
        dtype = plans.DTYPE_NAMES.index(value["dtype"])
        return plans.Layout(dtype, tuple(value["sizes"]), tuple(value["strides"]))
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return plans.Tensors(tuple(map(argument_of, value)))
    if isinstance(value, str):
        return plans.Device() if value.startswith("cuda") else plans.Constant(ENUMS[value])
    return None if value is None else plans.Constant(value)


def recorded_calls():
    sent = {name for name, _ in remote_operations()}
    for line in (ROOT / "tests/data/cuda-layouts.jsonl").read_text().splitlines():
        row = json.loads(line)
        name = row["op"].replace(".", "::", 1).removesuffix(".default")
        if name in sent and traits_of(name).base_name not in MISPREDICTED_ON_CUDA:
            yield pytest.param(name, row, id=f"{row['workload']}-{name}")


def significant(layout):
    """A stride means nothing along a dimension of one element."""
    steps = [step for size, step in zip(layout.sizes, layout.strides, strict=True) if size > 1]
    return layout.dtype, layout.sizes, steps


@pytest.mark.parametrize(("name", "row"), list(recorded_calls()))
def test_what_is_not_asked_of_a_cuda_server_is_predicted_right(name, row):
    traits = traits_of(name)
    values = [
        row["args"][position]
        if position < len(row["args"])
        else row["kwargs"].get(a.name, a.default_value)
        for position, a in enumerate(traits.schema.arguments)
    ]
    arguments = [argument_of(value) for value in values]
    operands = [
        [0] * len(a.items) if isinstance(a, plans.Tensors) else 0
        for a in arguments
        if plans.has_operand(a)
    ]
    predicted = prediction.predict(traits, arguments, operands, b"").outputs
    real = [row["out"]] if len(predicted) == 1 else row["out"] or []
    for nth, (output, recorded) in enumerate(zip(predicted, map(argument_of, real), strict=True)):
        if isinstance(output, plans.Constant):
            assert output == recorded
        elif traits.first_auxiliary and nth >= traits.first_auxiliary:
            assert output is not None or recorded is None  # Any slot can hold a note.
        elif not isinstance(output, plans.Same):
            ours, theirs = (plans.layouts_in([part]) for part in (output, recorded))
            assert list(map(significant, ours)) == list(map(significant, theirs))


def test_the_table_of_dtypes_is_in_pytorchs_order():
    for number, name in enumerate(plans.DTYPE_NAMES):
        if "q" not in name:
            made = torch.ops.aten.empty.memory_format([0], dtype=number, device="meta")
            assert made.dtype == getattr(torch, name)
