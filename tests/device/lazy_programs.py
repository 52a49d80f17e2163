"""Tests that need --lazy-reads from the start of their process. test_lazy_reads.py runs them."""

import collections
import copy
import csv
import decimal
import fractions
import gc
import io
import itertools
import json
import math
import numbers
import operator
import pickle
import sqlite3
import statistics
import struct

import numpy as np
import pytest
import torch
import yaml

import rgpu
import rig
from outboard.device.api import lazy_numbers


def lazy(number):
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    found = torch.full((), number, dtype=dtype, device="rgpu").item()
    assert type(found) is not type(number)
    return found


def in_csv(n):
    csv.writer(file := io.StringIO()).writerow([n])
    return file.getvalue()


def through_torch_save(n):
    torch.save(collections.OrderedDict(history=[(1, n)]), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def in_place(n):
    x = torch.zeros(5, device="rgpu")
    x[1] = n
    x += n
    return x.add(x, alpha=n).cpu()


USES = [
    *(str, repr, bool, int, float, complex, hash, round, abs, operator.neg, in_csv, in_place),
    *(math.floor, math.ceil, math.trunc, math.exp, math.isnan, through_torch_save),
    *(lambda n: round(n, 1), lambda n: f"{n:8.3f} {n} {n!r}", lambda n: "%.2f %d %s" % (n, n, n)),  # noqa: UP031
    *(lambda n: isinstance(n, float), lambda n: isinstance(n, int), np.isscalar),
    *(lambda n: isinstance(n, numbers.Real), lambda n: isinstance(n, numbers.Integral)),
    *(lambda n: pickle.loads(pickle.dumps([n])), lambda n: str(copy.deepcopy({"a": n}))),
    *(json.dumps, lambda n: json.dumps({n: [n]}, indent=1), lambda n: json.dumps([n], default=str)),
    *(lambda n: json.dumps({n}, default=list), yaml.safe_dump, lambda n: yaml.dump([n, n])),
    *(lambda n: n.as_integer_ratio(), lambda n: n.real, lambda n: struct.pack("d", n)),
    *(lambda n: str(sum([n, n, 1])), lambda n: str(max(n, 1)), lambda n: math.fsum([n, n])),
    *(lambda n: {2.5: "a", 3: "b"}[n], lambda n: fractions.Fraction(1, 2) + n),
    *(lambda n: statistics.mean([n, n + 1, 4.0]), lambda n: statistics.stdev([n, n + 1])),
    *(lambda n: statistics.mean([n, n + 1]), lambda n: statistics.fmean([n, 1])),
    *(np.array, np.sqrt, np.float32, lambda n: np.array([n, n]), lambda n: np.mean([n, 1])),
    *(lambda n: n * np.ones(2, np.float32), lambda n: np.ones(2, np.float32) * n),
    *(lambda n: np.float32(2) * n, lambda n: np.ones(2, np.uint8) + n, lambda n: np.full(2, n)),
    *(lambda n: np.where([True, False], np.ones(2, np.float32), n), lambda n: np.stack([n, n])),
    *(lambda n: np.mean(collections.deque([n, n])), lambda n: np.hstack(collections.deque([n]))),
    *(torch.tensor, torch.as_tensor, torch.asarray, lambda n: torch.tensor(data=[[n, 1]])),
    *(lambda n: torch.tensor([n], dtype=torch.half), lambda n: torch.ones(1).new_tensor([n])),
    *(lambda n: torch.FloatTensor([n]), lambda n: torch.full((2,), n), torch.arange),
    *(lambda n: torch.ones(2).half() * n, lambda n: n - torch.ones(2), lambda n: n > torch.ones(2)),
    *(lambda n: torch.arange(9).clamp(max=n), lambda n: torch.ones(2) / n),
    lambda n: sqlite3.connect(":memory:").execute("select ?", (n,)).fetchone(),
]
USES_OF_INTEGERS = [
    *(range, hex, operator.invert, torch.zeros, lambda n: [1] * n, lambda n: n * "a"),
    *(lambda n: "abcde"[n], lambda n: torch.arange(9)[n], lambda n: torch.arange(9)[:n]),
    *(lambda n: torch.ones(6).view(n, -1), lambda n: np.arange(9)[n], lambda n: n << 1 & n),
    lambda n: torch.LongTensor([n]),
]


def test_each_use_gives_what_a_real_number_gives():
    cases = [*itertools.product(USES, (2.5, 3)), *itertools.product(USES_OF_INTEGERS, [3])]
    different = []
    for use, number in cases:
        expected = use(number)
        try:
            found = lazy_numbers.with_values(use(lazy(number)))
        except Exception as error:
            found = error
        if (type(found), repr(found)) != (type(expected), repr(expected)):
            different.append((getattr(use, "__code__", use), number, found, expected))
    assert not different, "\n".join(map(str, different))


def test_arithmetic_gives_pythons_results_and_errors():
    def outcome(operation, *operands):
        try:
            return repr(operation(*operands))
        except ArithmeticError as error:
            return type(error)

    names = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "eq")
    values = (0, -7, 3, 0.0, -2.5, math.inf, math.nan)
    for name, a, b in itertools.product(names, values, values):
        operation = getattr(operator, name)
        for pair in ((lazy(a), b), (a, lazy(b)), (lazy(a), lazy(b))):
            assert outcome(operation, *pair) == outcome(operation, a, b), (name, a, b)
    with pytest.raises(ZeroDivisionError):
        lazy(1.0) / lazy(0)


def test_what_takes_no_lazy_number_names_the_flag():
    with pytest.raises(TypeError, match="--lazy-reads"):
        decimal.Decimal(lazy(2.5))


def test_a_loop_that_adds_up_its_reads_waits_once_at_the_end():
    x, total, correct = torch.zeros((), device="rgpu"), 0.0, 0
    with rig.counting() as added:
        for _ in range(200):
            total += x.add_(1).item() * 2 / 4
            correct += (x > 50).sum().item()
    assert added["waits"] == 0
    with rig.counting() as added:
        assert (correct, total) == (150, 10050)
    assert added["waits"] <= 1


def test_booleans_and_pytorchs_own_reads_are_never_lazy():
    x = torch.ones((), device="rgpu")
    assert (x > 0).item() is True and type(float(x + 1)) is float and f"{x + 1:.1f}" == "2.0"


def test_a_long_sum_holds_no_chain():
    x, total = torch.ones((), device="rgpu"), 0
    for _ in range(30_000):
        total = total + x.add_(0).item()
    alive = sum(map(lazy_numbers.is_lazy, gc.get_objects()))
    assert alive <= lazy_numbers.MAX_PENDING + 10 and total == 30_000


def test_compiled_code_reads_and_takes_numbers():
    scale = torch.compile(lambda x, n: x * x.sum().item() * n, backend="eager")
    for number in (2.0, 3.0):
        assert scale(torch.ones(2, device="rgpu"), lazy(number)).tolist() == [2 * number] * 2


@pytest.mark.cpu_server
def test_a_failure_reaches_all_that_is_made_from_its_number():
    failed = torch.ones(3, device="rgpu")[torch.tensor([7])]
    with pytest.raises(IndexError):
        torch.rgpu.synchronize()
    total, sound = failed.item() * 2 + lazy(1.0), lazy(4.0)
    for _ in range(2):
        with pytest.raises(rgpu.RemoteError, match="has no value"):
            str(total)
    assert sound == 4
    with pytest.raises(rgpu.RemoteError, match="has no value"):
        torch.zeros(1).pin_memory().copy_(failed, non_blocking=True)
        torch.rgpu.synchronize()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x, known: torch.rgpu.synchronize(),
        lambda x, known: x.sum().item(),
        lambda x, known: known.tolist(),
        lambda x, known: torch.rgpu.current_stream().record_event().synchronize(),
    ],
)
def test_any_later_wait_completes_a_copy_into_pinned_memory(proxy, wait):
    proxy.delay_seconds = 0.02
    x, host = torch.ones(2_000_000, device="rgpu"), torch.zeros(2_000_000).pin_memory()
    known = torch.ones(1).to("rgpu")
    with rig.counting() as added:
        host.copy_(x, non_blocking=True)
        x.to("cpu", non_blocking=True)  # Its target is freed before the data comes.
        x.zero_()
    assert added["waits"] == 0
    wait(x, known)
    assert host.min() == 1


def test_an_upload_from_pinned_memory_follows_the_copy_into_it(proxy):
    proxy.delay_seconds = 0.02
    host = torch.zeros(5000).pin_memory().copy_(torch.ones(5000, device="rgpu"), non_blocking=True)
    assert torch.from_numpy(host.numpy())[1:].to("rgpu", non_blocking=True).sum().item() == 4999


def test_a_copy_into_other_memory_is_done_when_it_returns():
    assert torch.zeros(3).copy_(torch.ones(3, device="rgpu"), non_blocking=True).sum() == 3
