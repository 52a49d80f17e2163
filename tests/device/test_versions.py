"""A write gives its tensor a new version, as on the CPU. Autograd finds stale inputs by that."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import operator_database as database
import rig

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = sorted({*database.chosen(), "_foreach_add", "_foreach_copy", "split_with_sizes_copy"})


def changed_by(write, op, sample, device):
    """Return, for each tensor of the call, whether its version changed."""
    first, rest, named = tree_map_only(
        torch.Tensor, lambda t: t.to(device, copy=True), (sample.input, sample.args, sample.kwargs)
    )
    named = {k: device if k == "device" else v for k, v in named.items() if k != "disable_fastpath"}
    function = op.inplace_variant
    if write == "out":
        function = op
        named["out"] = tree_map_only(torch.Tensor, torch.zeros_like, op(first, *rest, **named))
    tensors = list(filter(torch.is_tensor, tree_leaves((first, rest, named))))
    before = [tensor._version for tensor in tensors]
    function(first, *rest, **named)
    torch.rgpu.synchronize()
    return [tensor._version != version for tensor, version in zip(tensors, before, strict=True)]


@pytest.mark.parametrize("name", NAMES)
def test_versions_change_as_on_the_cpu(name):
    op = database.OPERATIONS[name]
    writes = ["in place"] * bool(getattr(op, "inplace_variant", None)) + ["out"] * op.supports_out
    if not writes:
        pytest.skip("it writes nothing")
    for sample in database.samples(op, database.Variant(torch.float32, "inference")):
        for write in writes:
            expected = found = None
            with contextlib.suppress(Exception), rig.reading_zeros():  # Not every sample fits.
                expected = changed_by(write, op, sample, "cpu")
                found = changed_by(write, op, sample, "rgpu")
            with contextlib.suppress(RuntimeError):
                torch.rgpu.synchronize()
            assert found == expected or (found is None and rig.NATIVE == "cuda"), (write, sample)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"foreach": False}])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_backward_through_weights_that_a_step_has_changed_raises(kind, options):
    weight, x = (torch.ones(2, device="rgpu", requires_grad=True) for _ in range(2))
    loss, weight.grad = (weight * x).sum(), torch.ones(2, device="rgpu")
    kind([weight], **options).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_view_follows_a_foreach_write_to_its_base():
    x = torch.ones(4, device="rgpu", requires_grad=True)
    base = x * 1
    view = base[:2]
    torch._foreach_mul_([base], 3.0)
    view.sum().backward()
    assert rig.holds(x.grad, [3, 3, 0, 0])
