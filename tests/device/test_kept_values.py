"""A read that the client can answer makes no wait, and gives the server's very bits."""

import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import rgpu
import rig

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
EDGES = [0, -0.0, 1, -1, 0.1, 2.5, 127, 128, 255, 2049, 2**24 + 1, 1e-40, 1e30, math.inf, math.nan]
NUMBERS = [0, 1, -1, True, 0.1, 0.5, 300, 2**24 + 1, 2**40, math.inf]
OF_ONE = [
    *(torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.abs, torch.clone, torch.neg),
    *(torch.logical_not, torch.bitwise_not, torch.all, torch.any, torch.count_nonzero),
    *(torch.sum, torch.max, torch.min, torch.amax, torch.argmax, lambda x: x.cumsum(0)),
    *(lambda x: x.sum(-1), lambda x: x.any(0), lambda x: x.t().contiguous()),
    *(lambda x, dtype=dtype: x.to(dtype) for dtype in DTYPES),
]
OF_TWO = [
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.add, torch.sub, torch.mul),
    *(torch.rsub, torch.logical_and, torch.bitwise_or, torch.bitwise_xor, torch.div),
]


def bits(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).tolist()


def servers_bits(tensor):
    """`cat` is no operation that the client works out."""
    return bits(torch.cat([tensor.reshape(-1).view(torch.uint8), tensor.new_empty(0).byte()]))


def waits_of(work):
    with rig.counting() as added:
        work()
    return added["waits"]


@pytest.mark.values
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_the_client_works_out_is_what_the_server_has(dtype):
    edges = torch.tensor(EDGES + [-each for each in EDGES], dtype=torch.float64).view(5, 6)
    calls = [
        *OF_ONE,
        *(lambda x, op=op: op(x, x[1]) for op in OF_TWO),
        *(lambda x, op=op, n=n: op(x, n) for op, n in itertools.product(OF_TWO, NUMBERS)),
    ]
    answered = 0
    for host, call in itertools.product((edges.to(dtype), edges.nan_to_num(7).to(dtype)), calls):
        try:
            call(host)
        except (RuntimeError, TypeError):
            continue
        result = call(host.to("rgpu"))
        before = rgpu.stats()["waits"]
        found = bits(result)
        if rgpu.stats()["waits"] == before:
            answered += 1
            assert found == servers_bits(result), (calls.index(call), host)
    assert answered > 40


@pytest.mark.parametrize(
    "call",
    [
        *(lambda x: x.sum(), lambda x: x * 3, lambda x: x.long(), lambda x: x.half()),
        *(lambda x: x.argmax(), lambda x: x.sort().indices, lambda x: (x / 0).isinf()),
        *(lambda x: (x > 0).long() // 0.0, lambda x: x.abs(), lambda x: x.max()),
    ],
)
def test_what_could_differ_between_devices_is_asked(call):
    result = call(torch.tensor([0.1, 0.1, math.nan]).to("rgpu"))
    assert waits_of(result.cpu) == 1


def test_the_questions_that_training_loops_repeat_make_one_wait():
    mask = torch.ones(8, 512, dtype=torch.long).to("rgpu")
    assert waits_of(lambda: (bool(mask.bool().all()), (mask == 0).any().item(), mask.tolist())) == 0
    loss = torch.rand(4, device="rgpu").sum()
    assert waits_of(lambda: (bool(loss.isnan()), bool(loss.isinf()), loss.item())) == 1
    scores = torch.rand(10, device="rgpu")
    assert waits_of(lambda: [score.item() for score in scores]) == 1
    large = torch.rand(10_000, device="rgpu")
    assert waits_of(lambda: (large[7].item(), large[7].item())) == 1


def resize_and_fill(x):
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(16)
    x.copy_(torch.full((4,), 2.0))


def train_statistics(x):
    F.batch_norm(torch.full((2, 4), 9.0, device=x.device), x, x.clone(), training=True)


def step_optimizer(x):
    weight = torch.nn.Parameter(x)
    weight.grad = torch.ones_like(x)
    torch.optim.Adam([weight], lr=0.5, fused=True).step()


@pytest.mark.values
@pytest.mark.parametrize(
    "write",
    [
        *(lambda x: x.add_(1), lambda x: x.data.zero_(), lambda x: x[1:].fill_(5)),
        *(lambda x: x.view(torch.int32)[0].zero_(), lambda x: torch.neg(x.clone(), out=x)),
        *(lambda x: x[2:].copy_(torch.zeros(2)), lambda x: x.copy_(torch.zeros(4))),
        *(lambda x: torch._foreach_mul_([x], 2), lambda x: x.untyped_storage().fill_(0)),
        lambda x: x.untyped_storage()[4:8].copy_(torch.zeros(1).untyped_storage()),
        lambda x: x.__setitem__(x > 1, 0),
        lambda x: x.add_(torch.ones(4, device=x.device).to_sparse()),
        lambda x: torch.compile(lambda y: y.mul_(3), backend="aot_eager")(x),
        *(resize_and_fill, train_statistics, step_optimizer),
    ],
)
def test_any_write_drops_what_is_kept_and_spares_what_was_made_before(write):
    host = torch.arange(1.0, 5)
    x = host.to("rgpu")
    copy, is_large = x.clone(), x > 2
    x.tolist()
    write(x)
    write(host)
    torch.testing.assert_close(x.cpu(), host)
    assert copy.tolist() == [1, 2, 3, 4] and is_large.tolist() == [False, False, True, True]


@pytest.mark.values
def test_a_replay_drops_what_is_kept():
    x, graph = torch.zeros(2).to("rgpu"), torch.rgpu.CUDAGraph()
    with torch.rgpu.graph(graph):
        y = x.add_(1) > 1
    for count in (1, 2, 3):
        graph.replay()
        assert x.tolist() == [count] * 2 and y.tolist() == [count > 1] * 2


@pytest.mark.cpu_server
def test_a_failed_tensor_raises_at_every_read():
    x = torch.ones(3).to("rgpu")
    x.tolist()
    x.index_fill_(0, torch.tensor([7]).to("rgpu"), 0)
    for read in (x.tolist, x.isnan().tolist, x.tolist, lambda: torch.save(x, io.BytesIO())):
        with pytest.raises(rgpu.RemoteError, match="index_fill"):
            read()


def test_a_kept_value_ends_with_its_session(connect, server):
    connect(server.address)
    x = torch.ones(3).to("rgpu")
    rgpu.reset()
    with pytest.raises(rgpu.SessionLost):
        x.tolist()


def test_what_is_kept_is_bounded_and_can_be_turned_off(connect, server):
    masks = [torch.zeros(200_000, dtype=torch.bool).to("rgpu") for _ in range(40)]
    assert (waits_of(masks[-1].cpu), waits_of(masks[0].cpu)) == (0, 1)
    connect(server.address, RGPU_KEEP_VALUES=0)
    assert waits_of(torch.ones(3).to("rgpu").cpu) == 1
