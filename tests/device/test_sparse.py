import copy
import io

import pytest
import torch
from torch import nn

import rig

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


LAST = f"rgpu:{rig.device_count() - 1}"


def uncoalesced(device):
    indices, values = torch.tensor([[0, 2, 0], [1, 2, 1]]), torch.tensor([1.0, 2.0, 3.0])
    return torch.sparse_coo_tensor(indices, values, (3, 3), device=device)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "call",
    [
        lambda s, d: s,
        lambda s, d: s.coalesce().values(),
        lambda s, d: s + s.t() * 2,
        lambda s, d: d + s,
        lambda s, d: d.add_(s, alpha=-2),
        lambda s, d: s.mul_(2).div_(4).neg_(),
        lambda s, d: s.add_(d.to_sparse()),
        lambda s, d: torch.add(s, s, out=torch.zeros_like(s)),
        lambda s, d: s @ d,
        lambda s, d: torch.sparse.mm(s, s),
        lambda s, d: torch.sparse.softmax(s, 1),
        lambda s, d: torch.sparse.sum(s, 0),
        lambda s, d: d.sparse_mask(s.coalesce()),
        lambda s, d: torch.cat([s, s]),
        lambda s, d: s.double()[0],
        lambda s, d: s.index_select(0, torch.tensor([2, 0]).to(s.device)),
        lambda s, d: copy.deepcopy(s).zero_(),
        lambda s, d: saved_and_loaded(s),
        lambda s, d: s.cpu().to(s.device),
        lambda s, d: d.to_sparse_csr() @ d,
        lambda s, d: d.to_sparse_csr().cpu().to(d.device).to_sparse_csc(),
        lambda s, d: s.to_sparse_csr().mul_(3).t(),
        lambda s, d: torch.autograd.grad((s @ d.requires_grad_()).sum(), d)[0],
    ],
)
@pytest.mark.values
def test_a_sparse_operation_agrees_with_the_cpu(call):
    ours, theirs = (
        call(uncoalesced(device), torch.arange(9.0).view(3, 3).to(device))
        for device in (LAST, "cpu")
    )
    assert ours.device == torch.device(LAST) and ours.layout == theirs.layout
    rig.assert_close(ours.cpu().to_dense(), theirs.to_dense())
    rig.assert_close(ours.to_dense().cpu(), theirs.to_dense())


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.values
def test_an_embedding_trains_on_sparse_gradients(layer, kind):
    def train(device):
        torch.manual_seed(0)
        table, ids = layer(10, 3, sparse=True).to(device), torch.randint(10, (4, 5)).to(device)
        optimizer = kind(table.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            for half in ids.chunk(2):
                table(half).square().sum().backward()
            optimizer.step()
        assert table.weight.grad.is_sparse
        return table.weight.cpu()

    rig.assert_close(train("rgpu"), train("cpu"))


def test_sgd_on_sparse_gradients_makes_no_waits():
    table, ids = nn.Embedding(10, 3, sparse=True).to("rgpu"), torch.tensor([1, 1, 4]).to("rgpu")
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    with rig.counting() as added:
        table(ids).square().sum().backward()
        optimizer.step()
    assert added["waits"] == 0


def test_a_failure_names_the_operation():
    with pytest.raises(RuntimeError, match=r"aten::add\.Tensor at .*test_sparse"):
        uncoalesced("rgpu") + torch.ones(2, 2).to_sparse().to("rgpu")


@pytest.mark.cpu_server
def test_the_gradient_of_a_sparse_maximum_is_refused_by_name():
    dense = torch.ones(3, 3, device="rgpu", requires_grad=True)
    sparse = uncoalesced("rgpu").to_sparse_csr()
    torch.sparse.mm(sparse, dense, "sum").sum().backward()
    assert dense.grad[:, 0].tolist() == [0, 4, 2]
    with pytest.raises(NotImplementedError, match="reduce='amax'"):
        torch.sparse.mm(sparse, dense, "amax").sum().backward()
