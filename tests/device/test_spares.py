"""The server writes small results into tensors that the program has freed."""

import pytest
import torch

import late
import rgpu
import rig
from outboard.server.executor.plan import CALLS_BEFORE_REUSE
from outboard.server.memory.spares import MAX_SPARE_BYTES, MAX_TOTAL_BYTES

CALLS = range(3 * CALLS_BEFORE_REUSE)


@pytest.mark.values
@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: y[1:],
        lambda y: y.view(torch.int32),
        lambda y: y.resize_(600)[:4],
        lambda y: y.resize_(2),
        lambda y: y.new_empty(0).set_(y.untyped_storage()),
        lambda y: torch.neg(y.repeat(2), out=y.resize_(0)),
    ],
)
def test_what_is_kept_is_never_written_and_what_was_resized_is_not_reused(keep):
    def program(device):
        x, kept = torch.arange(4.0).to(device), []
        for n in CALLS:
            y = keep(x * float(n))
            if n % 3 == 0:
                kept.append(y)
        return kept

    rig.assert_close(program("rgpu"), program("cpu"))


def test_a_failure_is_not_hidden_by_a_spares_old_value():
    x = torch.ones(4, device="rgpu")
    for _ in CALLS:
        x.neg()
    y = late.fail(x).neg()
    for _ in range(2):
        with pytest.raises(rgpu.RemoteError, match="late::fail"):
            y.cpu()
    assert rig.holds(x.neg(), [-1] * 4)


@pytest.mark.cuda_server
def test_spares_are_not_counted_as_the_programs_memory():
    x = torch.ones(MAX_SPARE_BYTES // 4, device="rgpu")
    before = torch.rgpu.memory_allocated()
    for count in (CALLS_BEFORE_REUSE, 2 * MAX_TOTAL_BYTES // MAX_SPARE_BYTES):
        results = [x.neg() for _ in range(count)]
    del results
    assert torch.rgpu.memory_allocated() == before
