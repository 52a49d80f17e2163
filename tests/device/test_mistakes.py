"""What PyTorch checks on the host raises at the call, with its type, and harms nothing."""

import contextlib
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import operator_database as database
import rig
from outboard.device import session

# A GPU finds these in its kernel.
ABOUT_THE_VALUES = re.compile(
    r"index \d+ is out of bounds for|probability tensor|invalid multinomial"
)
WITH_ERRORS = [n for n, op in database.OPERATIONS.items() if getattr(op, "error_inputs_func", None)]
pytestmark = pytest.mark.filterwarnings("ignore")


def moved(tree):
    """To the device, with the same strides and the same memory in common."""
    storages, tensors = {}, {}

    def move(tensor):
        if tensor.layout != torch.strided or not tensor.is_cpu:
            return tensor.to("rgpu") if tensor.is_cpu else tensor
        storage = tensor.untyped_storage()
        there = storages.setdefault(storage._cdata, storage.to(device=torch.device("rgpu:0")))
        twin = torch.empty(0, dtype=tensor.dtype, device="rgpu")
        twin.set_(there, tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensors.setdefault(id(tensor), twin.requires_grad_(tensor.requires_grad))

    return tree_map_only(torch.Tensor, move, tree)


def error_of(call):
    try:
        call()
    except Exception as error:
        return error


def assert_raises_like(expected, call, tensors):
    before = [tensor.detach().cpu() for tensor in tensors]
    error = error_of(call)
    torch.rgpu.synchronize()
    if error is None and rig.NATIVE == "cuda":
        return  # CUDA's kernel takes what the CPU's does not.
    assert isinstance(error, type(expected) if rig.NATIVE == "cpu" else Exception), expected
    for tensor, old in zip(tensors, before, strict=True):
        if old.numel():  # An empty out= is resized before the checks, as on the CPU.
            rig.assert_close(tensor.flatten(), old.flatten(), equal_nan=True)


@pytest.mark.parametrize("name", WITH_ERRORS)
def test_the_databases_mistakes_raise_at_the_call(name):
    op = database.OPERATIONS[name]
    for case in op.error_inputs("cpu"):
        sample = case.sample_input
        first, rest, named = moved((sample.input, sample.args, sample.kwargs))
        named = {key: "rgpu" if key == "device" else value for key, value in named.items()}
        expected = error_of(lambda s=sample: op(s.input, *s.args, **s.kwargs))
        if expected is not None and not ABOUT_THE_VALUES.search(str(expected)):
            tensors = [t for t in tree_leaves((first, rest)) if torch.is_tensor(t) and t.is_rgpu]
            assert_raises_like(expected, lambda a=first, b=rest, c=named: op(a, *b, **c), tensors)


# Each mistake follows a right call that is as like it as can be. x is n by n, and i is arange(n).
MISTAKES = [
    ("x[i] = x.new_ones(n, n)", "x[i] = x.new_ones(n - 1, n)"),
    ("x.index_put((i,), x + 1)", "x.index_put((i,), x[1:] + 1)"),
    ("x.masked_fill(x > 0, 0)", "x.masked_fill(x[1:] > 0, 0)"),
    ("x[i] = x + 1", "x[i] = x.double()"),
    ("x[i]", "x[i.float()]"),
    ("x.masked_fill_(x > 5, 0)", "x.masked_fill_(x, 0)"),
    ("x.half().masked_fill_(x > 0, -1e4)", "x.half().masked_fill_(x > 0, -1e9)"),
    ("i.byte().fill_(200)", "i.byte().fill_(300)"),
    ("x.new_full((n,), 1.0, dtype=torch.half)", "x.new_full((n, n), 1e9, dtype=torch.half)"),
    ("i ** 3", "i ** -3"),
    ("x.uniform_(1.5, 2.5)", "x.uniform_(2.5, 1.5)"),
    ("x.normal_(0, 2)", "x.normal_(0, -2)"),
    ("x.bernoulli_(0.3)", "x.bernoulli_(1.3)"),
    ("torch.randint(2, 5, (n,), device=x.device)", "torch.randint(5, 2, (n,), device=x.device)"),
    ("x[:1].max()", "x[:0].max()"),
    ("x.softmax(1)", "x.softmax(3)"),
    ("x.softmax(0)", "i.softmax(0)"),
    ("x.mean()", "i.mean()"),
    ("i & i", "x & x"),
    ("i.add_(1)", "i.add_(1.5)"),
    ("i.floor_divide_(2)", "i.div_(2)"),
    ("x[1:] += x[:-1].clone()", "x[1:] += x[:-1]"),
    ("x[1:] = x[:-1].clone()", "x[1:] = x[:-1]"),
    ("x += x.clone().t()", "x += x.t()"),
    ("x[:1].add_(1)", "x[:1].expand(n, n).add_(1)"),
    ("x[i] = x.clone()", "x[i] = x"),
    ("x @ x", "x @ x.double()"),
    ("x.index_add_(0, i, x + 1)", "x.index_add_(0, i[1:], x + 1)"),
    ("x.index_copy_(0, i, x + 1)", "x.index_copy_(0, i, x.double())"),
    ("x.index_select(0, i)", "x.index_select(0, i.view(1, -1))"),
    ("x.scatter_(0, i.view(1, -1), x + 1)", "x.scatter_(0, i, x + 1)"),
    ("x.masked_scatter_(x > 5, x + 1)", "x.masked_scatter_(x > 5, x.double())"),
    ("x.lerp_(x + 1, 0.5)", "x.lerp_(x.double(), 0.5)"),
    ("x.topk(n)", "x.topk(n + 1)"),
    ("x.sort(1)", "x.sort(2)"),
    ("x.cumsum_(1)", "x.cumsum_(2)"),
    ("x.flip(1)", "x.flip(2)"),
    ("x.roll(1, 1)", "x.roll((1, 1), (0, 1, 0))"),
    ("x.repeat(1, 2)", "x.repeat(2)"),
    ("torch.stack([x, x])", "torch.stack([x, x[1:]])"),
    ("F.embedding(i, x)", "F.embedding(i.float(), x)"),
    ("F.cross_entropy(x, i)", "F.cross_entropy(x, i[1:])"),
    ("F.cross_entropy(x, i)", "F.cross_entropy(x, i.int())"),
    ("F.layer_norm(x, (n,), x[0])", "F.layer_norm(x, (n,), x[0].double())"),
    ("F.conv1d(x, x[:2, :, None])", "F.conv1d(x, x[:2, 1:, None])"),
    ("F.conv1d(x, x[:2, :, None])", "F.conv1d(x, x[:2, :, None].double())"),
    ("F.max_pool2d(x[None], n)", "F.max_pool2d(x[None], n + 1)"),
    ("F.pad(x, (1, 1), 'reflect')", "F.pad(x, (n, n), 'reflect')"),
    ("F.binary_cross_entropy(x * 0, x * 0)", "F.binary_cross_entropy(x * 0, x.long())"),
    ("torch._foreach_add_([x], [x + 1])", "torch._foreach_add_([x], [x[1:] + 1])"),
    ("torch._foreach_mul_([x], 1.5)", "torch._foreach_mul_([i], 1.5)"),
    ("x.multinomial(n)", "x.multinomial(n + 1)"),
]


def names_on(device, n):
    x, i = torch.ones(n, n, device=device), torch.arange(n, device=device)
    return {"torch": torch, "F": F, "n": n, "x": x, "i": i}


@pytest.mark.parametrize("n", [3, 300])
@pytest.mark.parametrize(("right", "wrong"), MISTAKES)
def test_a_common_mistake_raises_at_the_call_and_the_right_call_does_not_wait(right, wrong, n):
    exec(right, names_on("rgpu", n + 2))  # A server is asked about some operations once.
    with rig.counting() as added:
        exec(right, names_on("rgpu", n))
    assert added["waits"] == 0
    expected, names = error_of(lambda: exec(wrong, names_on("cpu", n))), names_on("rgpu", n)
    assert expected is not None
    assert_raises_like(expected, lambda: exec(wrong, names), [names["x"], names["i"]])


@pytest.mark.cuda_server
@pytest.mark.parametrize(
    "wrong", ["i[None] @ i[:, None]", "F.conv1d(x.long(), x.long()[..., None])"]
)
def test_a_dtype_that_only_the_cpu_takes_raises_at_the_call(wrong):
    with pytest.raises(RuntimeError):
        exec(wrong, names_on("rgpu", 3))


def test_trying_a_call_leaves_this_machines_random_numbers_alone():
    state, x = torch.get_rng_state(), torch.ones(7, 3, device="rgpu")
    torch.randn(7, 3, device="rgpu"), torch.randperm(7, device="rgpu"), torch.rand_like(x)
    x.bernoulli(), x.multinomial(2), torch.native_dropout(x, 0.5, True), x.uniform_()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", database.chosen())
def test_a_right_call_is_not_expected_to_fail(name):
    op, false_alarms = database.OPERATIONS[name], session.current().expected_failures.false_alarms
    false_alarms.clear()
    with warnings.catch_warnings(action="ignore"), rig.reading_zeros():
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            variant = database.Variant(dtype, "inference")
            for sample in database.samples(op, variant):
                with contextlib.suppress(Exception):
                    database.prepare(op, sample, variant, "rgpu")()
                with contextlib.suppress(RuntimeError):
                    torch.rgpu.synchronize()
    assert not false_alarms
