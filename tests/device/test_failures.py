"""A failed operation never gives a value, and its error says where it was called."""

import inspect
import pickle

import pytest
import torch

import rgpu
import rig


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1} "


def beyond():
    """On a GPU, such an index ends the session."""
    return torch.tensor([0, 99]).to("rgpu")


def failed(*sizes):
    """Only the server finds that no device has a kernel for `&` of floats."""
    x = torch.ones(sizes, device="rgpu")
    return x & x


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


def test_the_line_is_known_long_after():
    x = torch.ones(4, device="rgpu")
    place = next_line()
    x.bitwise_and(x)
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
        with pytest.raises(rgpu.RemoteError, match="bitwise_and"):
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
    x[1:].bitwise_and_(torch.ones(1, device="rgpu"))
    for spoil in (
        lambda: None,
        lambda: overwrite(x[:2]),
        lambda: x.mul_(0),
        lambda: x.copy_(x + 1),
    ):
        spoil()
        with pytest.raises(rgpu.RemoteError, match="bitwise_and_"):
            x[:2].cpu()
    overwrite(x)
    assert rig.holds(x.sum(), size)


def test_batch_norms_statistics_do_not_survive_a_failed_input():
    norm = torch.nn.BatchNorm1d(3).to("rgpu")
    norm(torch.ones(2, 3, device="rgpu"))
    norm(failed(2, 3))
    for _ in range(2):
        with pytest.raises(rgpu.RemoteError):
            norm.running_mean.cpu()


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
        (lambda x: torch.cat([x, x], out=x), RuntimeError, "also an input"),
    ],
)
def test_a_mistake_raises_at_the_call_and_harms_nothing(mistake, kind, words):
    x = torch.ones(2, 3, device="rgpu")
    with pytest.raises(kind, match=words):
        mistake(x)
    assert rig.holds(x, [[1] * 3] * 2)


def test_several_unseen_failures_are_raised_as_one():
    x = torch.ones(4, device="rgpu")
    x.bitwise_and(x)
    x.bitwise_or(x)
    with pytest.raises(rgpu.RemoteError, match=r"(?s)^aten::bitwise_and.*1 more.*bitwise_or"):
        torch.rgpu.synchronize()


def test_files_on_the_server_are_out_of_reach(tmp_path):
    (tmp_path / "secret").write_bytes(b"1234")
    with pytest.raises(NotImplementedError, match="from_file"):
        torch.from_file(str(tmp_path / "secret"), size=4, dtype=torch.uint8, device="rgpu").cpu()
