"""A failed operation never gives a value, and its error says where it was called."""

import contextlib
import inspect
import pickle

import pytest
import torch

import late
import rgpu
import rig


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1} "


def beyond():
    """On a GPU, such an index ends the session."""
    return torch.tensor([0, 99]).to("rgpu")


def failed(*sizes):
    return late.fail(torch.ones(sizes, device="rgpu"))


@pytest.mark.cpu_server
def test_a_late_error_names_the_operation_and_the_line_and_keeps_its_type():
    table, index = torch.nn.Embedding(4, 2).to("rgpu"), beyond()
    place = next_line()
    rows = table(index)
    with pytest.raises(rgpu.RemoteError) as caught:
        (rows * 2).sum().item()
    assert f"aten::embedding at {place}" in str(caught.value)
    revived = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(revived, IndexError) and str(revived) == str(caught.value)
    assert (revived.op, revived.remote_message) == ("aten::embedding", "index out of range in self")


def test_the_line_is_known_long_after():
    x = torch.ones(4, device="rgpu")
    place = next_line()
    late.fail(x)
    for _ in range(80_000):
        x.neg()
    with pytest.raises(rgpu.RemoteError, match=place):
        x.cpu()
    assert rig.holds(x, [1] * 4)


@pytest.mark.cpu_server
def test_an_error_in_backward_names_the_forward_line():
    x, index = torch.ones(4, device="rgpu", requires_grad=True), beyond() * 0
    place = next_line()
    picked = x.index_select(0, index)
    loss = (picked * 2).sum()
    index.data += 99
    loss.backward()
    with pytest.raises(rgpu.RemoteError, match=f"in the backward of {place}"):
        x.grad.cpu()


@pytest.mark.parametrize(
    "read",
    [
        *(torch.Tensor.cpu, repr, torch.nonzero, lambda x: x[0].item(), lambda x: x[:0].cpu()),
        lambda x: torch.equal(x, x),
        lambda x: torch.zeros(2, device="rgpu").add_(x).cpu(),
        lambda x: torch._foreach_neg([torch.ones(1, device="rgpu"), x])[0].cpu(),
        lambda x: x.resize_(100).cpu(),
    ],
)
def test_what_depends_on_a_failure_raises_at_every_read(read):
    x = failed(2)
    for _ in range(2):
        with pytest.raises(rgpu.RemoteError, match="late::fail"):
            read(x)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: x.fill_(1),
        lambda x: x.copy_(torch.ones(x.shape)),
        lambda x: x.copy_(torch.ones(x.shape, device="rgpu")),
        lambda x: torch.ones(x.shape, out=x),
    ],
)
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_failed_write_is_cured_only_by_overwriting_all_of_it(overwrite, size):
    x = torch.zeros(size, device="rgpu")
    late.fail_(x[1:])
    for spoil in (
        lambda: None,
        lambda: overwrite(x[:2]),
        lambda: x.mul_(0),
        lambda: x.copy_(x + 1),
    ):
        spoil()
        with pytest.raises(rgpu.RemoteError, match="late::fail_"):
            x[:2].cpu()
    overwrite(x)
    assert rig.holds(x.sum(), size)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.values
@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: torch.masked_select(x, x < 1, out=out),
        lambda x, out: torch.neg(x[:1], out=out),
        lambda x, out: torch.cat([x[:1], x[:1]], out=out),
        lambda x, out: torch.masked_select(x, x, out=out),  # A mistake, which writes nothing.
    ],
)
def test_an_out_that_is_written_in_part_cures_none_of_the_rest(write):
    x, out = torch.arange(4.0, device="rgpu"), failed(4)
    tail = out[2:]
    with pytest.raises(rgpu.RemoteError):
        torch.rgpu.synchronize()
    with contextlib.suppress(RuntimeError):
        write(x, out)
    with pytest.raises(rgpu.RemoteError, match="late::fail"):
        tail.cpu()


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x @ x, RuntimeError, "shapes cannot be multiplied"),
        (lambda x: x.add_(x.t() + 1), RuntimeError, "must match the size"),
        (lambda x: x[0].add_(x + 1), RuntimeError, "doesn't match the broadcast shape"),
        (lambda x: x.sum(5), IndexError, "Dimension out of range"),
        (lambda x: x + torch.ones(3), RuntimeError, "rgpu:0 and cpu"),
        (lambda x: torch.tensor(1.0).add_(x[0, 0]), RuntimeError, "rgpu:0 and cpu"),
        pytest.param(
            lambda x: torch.linalg.cholesky(-x[:, :2]),
            torch.linalg.LinAlgError,
            "positive-definite",
            marks=pytest.mark.values,
        ),
        (lambda x: x.new_empty(2**58), torch.OutOfMemoryError, "out of memory"),
        (lambda x: torch.cat([x, x], out=x), RuntimeError, "single memory location"),
    ],
)
def test_a_mistake_raises_at_the_call_and_harms_nothing(mistake, kind, words):
    x = torch.ones(2, 3, device="rgpu")
    with pytest.raises(kind, match=words):
        mistake(x)
    assert rig.holds(x, [[1] * 3] * 2)


def test_several_unseen_failures_are_raised_as_one():
    x = torch.ones(4, device="rgpu")
    late.fail(x)
    late.fail_(x)
    with pytest.raises(rgpu.RemoteError, match=r"(?s)^late::fail .*1 more.*late::fail_"):
        torch.rgpu.synchronize()


def test_files_on_the_server_are_out_of_reach(tmp_path):
    (tmp_path / "secret").write_bytes(b"1234")
    with pytest.raises(NotImplementedError, match="from_file"):
        torch.from_file(str(tmp_path / "secret"), size=4, dtype=torch.uint8, device="rgpu").cpu()


def test_the_class_that_a_traceback_names_can_be_imported():
    assert rgpu.RemoteIndexError.__bases__ == (rgpu.RemoteError, IndexError)
