"""PyTorch's operator database, as calls that can be made on any device and compared.

`python tests/operator_database.py FILE NAME...` saves what they give on CUDA itself.
"""

import contextlib
import itertools
import os
import random
import re
import sys
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map_only

import rig
from outboard.errors import SessionLost

SAMPLES = 10 if rig.IS_FULL else 3  # For each variant of an operation.
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
LEFT_OUT = {
    "as_strided.partial_views",  # It reads outside its tensor, which `.to()` leaves behind.
    "sparse.mm.reduce",  # See test_sparse.py.
}
if rig.NATIVE == "cuda":
    LEFT_OUT.add("to")  # Its samples depend on whether the process sees a GPU.
    LEFT_OUT.add("_foreach_max")  # Its gradient takes another path, with reads, off CUDA.
FIRST_ONLY = {"tensor_split"}  # PyTorch wants its other tensors on the CPU.
aten = torch.ops.aten


class Extra(NamedTuple):
    """Calls that the database lacks, in which a meta kernel is known to be wrong."""

    full_name: str
    function: object
    make_inputs: object
    supports_autograd = True
    supports_out = False

    def __call__(self, *arguments):
        return self.function(*arguments)

    def sample_inputs(self, device, dtype, requires_grad):
        def leaf(*sizes):
            return torch.rand(sizes).to(dtype).requires_grad_(requires_grad)

        for size in (2, 5):
            first, *rest = self.make_inputs(leaf, size)
            yield SampleInput(first, args=tuple(rest))


def _efficient_attention(query):
    return aten._efficient_attention_forward(query, query, query, *[None] * 5, 0.0, 0, True)[0]


def _lstm(x, *weights):
    state = x.new_zeros(1, x.size(1), 2)
    return torch.lstm(x, (state, state), weights, False, 1, 0.0, x.requires_grad, False, False)


def _in_evaluation(op):
    return lambda x, weight: op(x, weight, weight, weight.detach(), weight.detach(), 0.1, 1e-5)


def _traced_convolution(x, weight):
    return torch._convolution(
        x, weight, None, [1], [0], [1], False, [0], 1, *[False] * 2, True, True
    )


EXTRAS = [
    Extra(
        "traced_convolution",
        _traced_convolution,
        lambda leaf, n: (leaf(2, 3, n, 4), leaf(2, 3, 2, 2)),
    ),
    *(
        Extra(name, _in_evaluation(getattr(aten, name)), lambda leaf, n: (leaf(2, n, 3), leaf(n)))
        for name in ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
    ),
    *(
        Extra(
            f"{norm.__name__}_with_float_weights",
            lambda x, w, norm=norm, rest=rest: norm(
                x, *rest, w.float(), w.float(), **({"training": True} if None in rest else {})
            ),
            lambda leaf, n: (leaf(n, 4, 4), leaf(4)),
        )
        for norm, rest in (
            (F.batch_norm, (None, None)),
            (F.group_norm, (2,)),
            (F.layer_norm, ((4,),)),
        )
    ),
    Extra("lstm", _lstm, lambda leaf, n: (leaf(n, 3, 4), leaf(8, 4), leaf(8, 2))),
    Extra("weight_norm", torch._weight_norm, lambda leaf, n: (leaf(n, 4), leaf(n, 1), 0)),
    Extra("fused_dropout", torch._fused_dropout, lambda leaf, n: (leaf(n, 4), 0.5)),
    Extra("efficient_attention", _efficient_attention, lambda leaf, n: (leaf(2, n, 2, 8),)),
    Extra(
        "multilabel_margin_loss",
        lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"),
        lambda leaf, n: (leaf(n), torch.arange(n)),
    ),
    Extra(
        "float_to_integer_powers",
        lambda base, x: torch._foreach_pow(2.0, [x]),
        lambda leaf, n: (leaf(1), torch.arange(n, dtype=torch.int32)),
    ),
    Extra(
        "embedding_bag_of_mixed_indices",
        torch.embedding_bag,
        lambda leaf, n: (leaf(9, 4), torch.arange(n, dtype=torch.int32), torch.tensor([0, 1])),
    ),
]
FOREACH = [
    op
    for name in dir(database)
    if name.startswith("foreach_") and name.endswith("_op_db")
    for op in getattr(database, name)
]
OPERATIONS = {
    op.full_name: op
    for op in (*database.op_db, *FOREACH, *EXTRAS)
    if "jiterator" not in op.full_name and op.full_name not in LEFT_OUT
}


def chosen():
    """All of them in a full run. Otherwise a seeded sample, and the known hard cases.

    TEST_OPERATIONS, a regular expression, names others.
    """
    if only := os.environ.get("TEST_OPERATIONS"):
        return [name for name in OPERATIONS if re.fullmatch(only, name)]
    if rig.IS_FULL:
        return list(OPERATIONS)
    one_in = 4 if rig.DEVICE == "cuda" else 20  # Time on a real GPU is rare.
    sample = random.Random(0).sample(sorted(OPERATIONS), len(OPERATIONS) // one_in)
    hard = (
        "nn.functional.conv2d",
        "nn.functional.batch_norm",
        "nn.functional.logsigmoid",
        "index_put",
    )
    return sorted({*sample, *hard, *(extra.full_name for extra in EXTRAS)})


class Variant(NamedTuple):
    dtype: torch.dtype
    # "inference": nothing needs a gradient. "frozen": only the first input does, and "data": all
    # but the first. "permuted": no input is contiguous. Or "plain", "out" or "autocast".
    way: str


def variants(op):
    yield from (Variant(dtype, "plain") for dtype in FLOATS)
    # A kernel takes an empty tensor even of a dtype that it lacks, with an arbitrary result.
    for dtype in (torch.int64, torch.complex64):
        if isinstance(op, Extra) or dtype in op.supported_dtypes(rig.NATIVE):
            yield Variant(dtype, "plain")
    yield from (Variant(torch.float32, way) for way in ("permuted", "inference", "frozen", "data"))
    yield from (Variant(dtype, "autocast") for dtype in FLOATS[:2])
    if op.supports_out:
        yield Variant(torch.float32, "out")


def samples(op, variant):
    """Spread over all that the operation has, since neighbours are alike."""
    wants_gradients = (
        op.supports_autograd and variant.dtype in FLOATS and variant.way not in ("out", "inference")
    )
    torch.manual_seed(0)
    random.seed(0)
    found = []
    with contextlib.suppress(Exception):  # Not every generator can make every dtype.
        found += itertools.islice(
            op.sample_inputs("cpu", variant.dtype, requires_grad=wants_gradients), 100
        )
    if op.full_name.startswith("meshgrid"):  # They come from a set, in no fixed order.
        found.sort(key=lambda sample: sample.kwargs["indexing"])
    if variant.way in ("frozen", "data"):  # With one input, these are "plain" and "inference".
        found = [s for s in found if any(map(_needs_gradient, tree_leaves((s.args, s.kwargs))))]
    return found[:: max(len(found) // SAMPLES, 1)][:SAMPLES]


def _needs_gradient(value):
    return torch.is_tensor(value) and value.requires_grad


def _permuted(tensor):
    """The same values, in channels-last or else transposed."""
    if tensor.layout != torch.strided or tensor.dim() < 2:
        return tensor
    order = [0, *range(2, tensor.dim()), 1] if tensor.dim() > 2 else [1, 0]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def prepare(op, sample, variant, device):
    """Move the inputs, and return a function that gives the results, gradients and inputs."""

    def place(tensor):
        source = _permuted(tensor.detach()) if variant.way == "permuted" else tensor.detach()
        is_left_out = variant.way == ("data" if tensor is sample.input else "frozen")
        return source.to(device, copy=True).requires_grad_(tensor.requires_grad and not is_left_out)

    def place_all(tree):
        has_tensors = any(map(torch.is_tensor, tree_leaves(tree)))
        return tree_map_only(torch.Tensor, place, tree) if has_tensors else tree

    first, kwargs = place_all(sample.input), {k: place_all(v) for k, v in sample.kwargs.items()}
    args = sample.args if op.full_name in FIRST_ONLY else list(map(place_all, sample.args))
    if "device" in kwargs and op.full_name != "to":
        kwargs["device"] = device
    function = op
    if op in FOREACH:
        function, kwargs = (
            op.method_variant,
            {k: v for k, v in kwargs.items() if k != "disable_fastpath"},
        )

    def run():
        torch.manual_seed(0)
        with torch.autocast(device, torch.float16, enabled=variant.way == "autocast"):
            result = function(first, *args, **kwargs)
        if variant.way == "out":
            result = tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), result)
            torch.manual_seed(0)
            function(
                first, *args, **kwargs, out=result if torch.is_tensor(result) else tuple(result)
            )
        outputs, inputs = (
            tree_leaves(result),
            list(filter(torch.is_tensor, tree_leaves((first, args)))),
        )
        ends = [t.to_dense().abs().sum() for t in outputs if torch.is_tensor(t) and t.requires_grad]
        if ends and (starts := [t for t in inputs if t.requires_grad]):
            outputs += torch.autograd.grad(ends, starts, materialize_grads=True)
        return outputs + inputs

    return run


class Outcome(NamedTuple):
    layouts: list  # Or the error's text.
    values: list = None
    launches: int = 0
    synchronizations: int = 0


def _layout(value):
    """A stride means nothing along a dimension of one element, or in an empty tensor."""
    if not torch.is_tensor(value):
        return type(value).__name__
    is_strided = value.layout == torch.strided and value.numel()
    steps = (
        [s for n, s in zip(value.shape, value.stride(), strict=True) if n > 1] if is_strided else []
    )
    return str(value.dtype), tuple(value.shape), steps


def outcome(op, sample, variant, device):
    synchronize = torch.get_device_module(device).synchronize
    panel = rig.panel()
    try:
        run = prepare(op, sample, variant, device)
        if rig.DEVICE == "stand-in":
            run()  # What is asked or set up at first use is not counted.
        synchronize()
        before = panel.launches, panel.synchronizations
        results = run()
        synchronize()
        counts = panel.launches - before[0], panel.synchronizations - before[1]
        values = (
            tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), results)
            if rig.HAS_VALUES
            else None
        )
        return Outcome(list(map(_layout, results)), values, *counts)
    except SessionLost as error:
        raise AssertionError(f"{op.full_name} ended the session: {variant} {sample}") from error
    except Exception as error:
        with contextlib.suppress(RuntimeError):
            synchronize()
        return Outcome(f"{type(error).__name__}: {error}"[:300])


def outcomes(name, device, wanted=None):
    """Return them by variant and number. `wanted` leaves out the others."""
    op, found = OPERATIONS[name], {}
    with warnings.catch_warnings(action="ignore"), rig.reading_zeros():
        for variant in variants(op):
            if variant.way == "autocast" and device == "cpu":
                continue  # The CPU has other lists.
            for number, sample in enumerate(samples(op, variant)):
                key = str(variant.dtype), variant.way, number
                if wanted is None or key in wanted:
                    found[key] = tuple(outcome(op, sample, variant, device))
    return found


if __name__ == "__main__":
    torch.save({name: outcomes(name, "cuda") for name in sys.argv[2:]}, sys.argv[1])
