"""PyTorch's own operator database, on the device against the server's device itself."""

import re
import sys
import warnings

import pytest
import torch

import operator_database as database
import rig
from operator_database import Outcome

pytestmark = pytest.mark.usefixtures("every_read_asks")

NAMES = database.chosen()
# These return uninitialised memory, or draw their numbers another way on any device but the CPU.
SHAPE_ONLY = ("empty", "resize", *(("dropout", "attention") if rig.NATIVE == "cpu" else ()))
MAY_NEVER_RUN = {
    *("histogram", "histogramdd", "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"),
    *("linalg.eig", "_batch_norm_no_update"),
}
if rig.NATIVE == "cpu":
    MAY_NEVER_RUN |= {"efficient_attention", "fused_dropout"}
    MAY_NEVER_RUN |= {f"torch.ops.aten._{k}_attention_forward" for k in ("efficient", "flash")}
# A result is copied out of a larger storage or a lazy conjugate, a constant is made, an input is
# widened, or a solver's out= is put in column-major order and back.
A_FEW_MORE_LAUNCHES = re.compile(
    r"fft\..*|lstm|sgn|renorm|ldexp|trace|mvlgamma.*|linalg.slogdet|sparse.sampled_addmm|_foreach_mm"
    r"|nn.functional.(unfold|(linear|binary)_cross_entropy.*|(mse|smooth_l1|soft_margin)_loss)"
    r"|(linalg.)?svd|(svd|pca)_lowrank|linalg.lu_solve|triangular_solve"
)
# Under autocast, their CUDA kernels do their own inner products in 16 bits. Ours keep float32.
NOT_UNDER_AUTOCAST = ("pinverse", "linalg.pinv", "linalg.matrix_sqrth")
TOLERANCES = {"torch.float16": 2e-2, "torch.bfloat16": 8e-2}


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """A process that has registered rgpu cannot use a GPU itself, so another one does."""
    if rig.NATIVE == "cpu":
        return lambda name: database.outcomes(name, "cpu")
    path = tmp_path_factory.mktemp("native") / "outcomes.pt"
    rig.output_of(rig.run([sys.executable, database.__file__, path, *NAMES], patience=3000))
    return torch.load(path, weights_only=False).get


def assert_same_choices(name, key, ours, theirs):
    mine, expected = ours.layouts, theirs.layouts
    extra_launches = 6 * bool(A_FEW_MORE_LAUNCHES.fullmatch(name))
    # An out= that must be resized becomes contiguous, and so does what is narrowed from float32.
    if key[1] == "out" or (name.startswith("fft.") and key[0] == "torch.float16"):
        extra_launches += sum(a != b for a, b in zip(mine, expected, strict=True))  # Copies.
        mine, expected = ([layout[:2] for layout in layouts] for layouts in (mine, expected))
    assert mine == expected, key
    assert ours.launches <= theirs.launches + extra_launches, key
    assert ours.synchronizations <= theirs.synchronizations, key


def assert_same_values(name, dtype, ours, theirs):
    tolerance = TOLERANCES.get(dtype, 1e-3)
    for mine, expected in zip(ours, theirs, strict=True):
        if not torch.is_tensor(expected):
            assert repr(mine) == repr(expected)
        elif not any(word in name for word in SHAPE_ONLY):
            within = 0 if expected.itemsize == 1 else tolerance  # float8 is compared by its bits.
            torch.testing.assert_close(mine, expected, rtol=within, atol=within, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_an_operation_does_what_it_does_natively(native, name):
    # A sample that is refused natively says nothing of the device.
    expected = {key: row for key, row in native(name).items() if not isinstance(row[0], str)}
    if name.startswith(NOT_UNDER_AUTOCAST):
        expected = {key: row for key, row in expected.items() if key[1] != "autocast"}
    if not expected:
        assert name in MAY_NEVER_RUN
        pytest.skip("no sample runs natively")
    for key, row in database.outcomes(name, "rgpu", expected).items():
        ours, theirs = Outcome(*row), Outcome(*expected[key])
        assert not isinstance(ours.layouts, str), (key, ours.layouts)
        if rig.NATIVE == "cuda":
            assert_same_choices(name, key, ours, theirs)
        if rig.HAS_VALUES:
            assert_same_values(name, key[0], ours.values, theirs.values)


@pytest.mark.values
@pytest.mark.parametrize("name", NAMES)
def test_a_call_that_is_repeated_until_it_writes_into_spares_gives_the_same(name):
    op, variant = database.OPERATIONS[name], database.Variant(torch.float32, "plain")
    warnings.simplefilter("ignore")
    if not (samples := database.samples(op, variant)):
        pytest.skip("takes no float32")
    first = database.outcome(op, samples[-1], variant, "rgpu")
    if isinstance(first.layouts, str):
        if rig.NATIVE == "cpu":  # On a GPU, the test above holds refusals to CUDA's own.
            assert isinstance(database.outcome(op, samples[-1], variant, "cpu").layouts, str)
        pytest.skip("its sample does not run natively either")
    for _ in range(40):
        database.prepare(op, samples[-1], variant, "rgpu")()
    last = database.outcome(op, samples[-1], variant, "rgpu")
    assert last.layouts == first.layouts
    assert_same_values(name, "torch.float32", last.values, first.values)
