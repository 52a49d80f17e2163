"""PyTorch's own operator database, on the device against the server's device itself."""

import sys
import warnings

import pytest
import torch

import operator_database as database
import rig
from operator_database import Outcome

NAMES = database.chosen()
# These return uninitialised memory, or draw their numbers another way on any device but the CPU.
SHAPE_ONLY = ("empty", "resize", *(("dropout", "attention") if rig.NATIVE == "cpu" else ()))
TOLERANCES = {"torch.float16": 2e-2, "torch.bfloat16": 8e-2}


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """A process that has registered rgpu cannot use a GPU itself, so another one does."""
    if rig.NATIVE == "cpu":
        return lambda name: database.outcomes(name, "cpu")
    path = tmp_path_factory.mktemp("native") / "outcomes.pt"
    rig.output_of(rig.run([sys.executable, database.__file__, path, *NAMES], patience=3000))
    return torch.load(path, weights_only=False).get


def assert_same_values(name, dtype, ours, theirs):
    tolerance = TOLERANCES.get(dtype, 1e-3)
    for mine, expected in zip(ours, theirs, strict=True):
        if not torch.is_tensor(expected):
            assert repr(mine) == repr(expected)
        elif not any(word in name for word in SHAPE_ONLY):
            torch.testing.assert_close(
                mine, expected, rtol=tolerance, atol=tolerance, equal_nan=True
            )


@pytest.mark.parametrize("name", NAMES)
def test_an_operation_does_what_it_does_natively(native, name):
    # A sample that is refused natively says nothing of the device.
    expected = {key: row for key, row in native(name).items() if not isinstance(row[0], str)}
    if not expected:
        assert name in database.NEVER_RUNS[rig.DEVICE]
        pytest.skip("no sample runs natively")
    for key, row in database.outcomes(name, "rgpu", expected).items():
        ours, theirs = Outcome(*row), Outcome(*expected[key])
        assert not isinstance(ours.layouts, str), (key, ours.layouts)
        if rig.NATIVE == "cuda":
            assert ours.layouts == theirs.layouts, key
            assert ours.launches <= theirs.launches, key
            assert ours.synchronizations <= theirs.synchronizations, key
        if rig.HAS_VALUES:
            assert_same_values(name, key[0], ours.values, theirs.values)


@pytest.mark.values
@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_is_repeated_until_it_writes_into_spares_gives_the_same(name):
    op, variant = database.OPERATIONS[name], database.Variant(torch.float32, "plain")
    warnings.simplefilter("ignore")
    for sample in database.samples(op, variant)[-1:]:
        first = database.outcome(op, sample, variant, "rgpu")
        if isinstance(first.layouts, str):
            pytest.skip("its sample does not run here")
        for _ in range(40):
            database.prepare(op, sample, variant, "rgpu")()
        last = database.outcome(op, sample, variant, "rgpu")
        assert last.layouts == first.layouts
        assert_same_values(name, "torch.float32", last.values, first.values)
