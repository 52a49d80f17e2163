"""Plain tensors behave as on the CPU. Most tests run one program on both and compare."""

import copy
import gc

import pytest
import torch
from torch import nn

import rig
from rig import counting, holds

pytestmark = pytest.mark.usefixtures("every_read_asks")

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def like_cpu(program):
    """Make a test of a function that takes a device and returns tensors on it."""

    def test():
        torch.manual_seed(0)
        expected = program("cpu")
        torch.manual_seed(0)
        for actual, wanted in zip(program("rgpu"), expected, strict=True):
            assert type(actual) in (torch.Tensor, nn.Parameter) and actual.device.type == "rgpu"
            rig.assert_close(actual, wanted, equal_nan=True)

    return test


def grid(device):
    return torch.arange(24.0, device=device).view(4, 6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_common_dtype_goes_there_and_back(dtype):
    x = (torch.arange(6) % 3).to(dtype)
    there = x.to("rgpu")
    rig.assert_close(there * there + there, x * x + x, rtol=0, atol=0)
    assert holds(there[2], x[2].item()) and type(there[2].item()) is type(x[2].item())
    rig.assert_close(there.to(torch.complex128), x.to(torch.complex128), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e4m3fn], ids=str)
def test_storage_only_dtypes_are_stored(dtype):
    x = torch.arange(4).to(dtype)
    assert holds(x.to("rgpu").clone().float(), [0, 1, 2, 3])


@like_cpu
def test_views_write_through_to_their_base(device):
    base = grid(device)
    column, windows = base[:, 1], base.view(-1).unfold(0, 4, 5)
    column.mul_(-1)
    base.t()[2:4] += 100
    base.diagonal().zero_()
    base.unsafe_split(2)[1][0].copy_(torch.ones(6))
    torch.ops.aten._unsafe_view(base, [24])[5] = 7
    base.view(torch.int32)[3, 5] = 0
    return base, column, windows


@like_cpu
def test_layouts_change_in_place(device):
    a, b, c = grid(device), grid(device), torch.empty(0, device=device)
    a.t_().unsqueeze_(0).add_(1)
    b.as_strided_((2, 2), (1, 7), 3).neg_()
    c.set_(b.untyped_storage(), 2, (3, 3), (6, 1))
    return a, b, c


@like_cpu
def test_resizing_keeps_the_data_and_the_views(device):
    x = grid(device)
    row = x[1]
    x.resize_(1000)[24:] = 5
    row += 1
    y = grid(device)
    y.untyped_storage().resize_(0)
    y.untyped_storage().resize_(96)
    return x, row, y.fill_(2)


@like_cpu
def test_a_slice_of_a_storage_shares_its_memory(device):
    x = grid(device)
    part = x.new_empty(0).set_(x.untyped_storage()[8:40])
    return x, part[1:].neg_()


@like_cpu
def test_conjugate_and_negative_views(device):
    z = torch.randn(3, 3, dtype=torch.complex64).to(device)
    target = torch.zeros(3, 3, dtype=torch.complex64, device=device)
    target.conj().copy_(torch.randn(3, 3, dtype=torch.complex64))
    return z.conj(), z.conj().imag, z.mH @ z, z.conj() + 2j, target, z.conj()[0, 0]


@like_cpu
def test_copies_convert_broadcast_and_follow_strides(device):
    source, x = torch.randn(6, 4), torch.zeros(4, 6, device=device)
    x[:, ::2] = torch.arange(3)
    y = torch.zeros(4, 6, device=device).copy_(source.t())
    on_host = torch.zeros(2, 4, 12, dtype=torch.float64)
    on_host[:, :, ::2] = y
    wide = source[0].expand(3, 4).to(device)
    return x, y, on_host.to(device), wide, y[:1].expand(5, 6), y[1:, 2:], y[:0]


@like_cpu
def test_scalars_are_operands_and_keep_their_kind(device):
    whole, real = torch.arange(3, device=device), torch.ones(3, dtype=torch.float64, device=device)
    numbers = (2, 3, 2.0, 0.1, True, 2**62 + 1, -0.0, float("inf"), float("nan"), 1j)
    return [
        *(x * number for x in (whole, real) for number in numbers),
        *(1 / torch.full((1,), zero, device=device) for zero in (0.0, -0.0)),
        *(torch.arange(end, device=device) for end in (2, 3, 3.5)),
        *(real.half() * torch.tensor(number) for number in (0.5, 3, 1.5)),
        *torch._foreach_mul([whole, real], [2, 2]),
        *torch._foreach_mul([whole, real], [2.0, 3]),
        *(whole.add(whole, alpha=alpha) for alpha in (1, 2, 1)),
    ]


@like_cpu
def test_one_plan_serves_shared_and_distinct_arguments(device):
    a, b = grid(device), grid(device) * 2
    return torch.add(a, a, out=a).clone(), torch.add(a, b, out=grid(device)), a, b


@pytest.mark.values
@like_cpu
def test_shapes_that_depend_on_data(device):
    results = []
    for x in (torch.tensor([3, 0, 3, 1]).to(device), torch.tensor([0, 0, 5, 0]).to(device)):
        results += [x.nonzero(), x[x > 0], x.bincount(), x.repeat_interleave(x), x[x.cpu() == 0]]
        results += [*x.unique(return_counts=True), x.unique_consecutive(), (x > 9).nonzero()]
    return results


@pytest.mark.values
@like_cpu
def test_out_arguments_are_resized(device):
    x = torch.randn(4, 5).to(device)
    product, picked = torch.empty(0, device=device), torch.empty(0, device=device)
    places, order = (torch.empty(0, dtype=torch.int64, device=device) for _ in range(2))
    assert torch.mm(x, x.t(), out=product) is product
    assert torch.masked_select(x, x > 0, out=picked) is picked
    torch.nonzero(x > 0, out=places)
    room = torch.zeros(40, device=device)
    torch.masked_select(x, x < 0, out=room[3:3])
    return product, picked, places, room, *torch.sort(x, out=(picked.new_empty(0), order))


@like_cpu
def test_autograd_through_views_and_twice(device):
    leaf = torch.randn(3, 3).to(device).requires_grad_()
    edited = leaf * 2
    edited[1, :2].mul_(leaf[0, :2])
    (slope,) = torch.autograd.grad(edited.sin().sum(), leaf, create_graph=True)
    slope.square().sum().backward()
    return slope, leaf.grad


@like_cpu
def test_forward_mode_gradients(device):
    x, constant, tangent = torch.randn(3, 3).to(device)
    return torch.func.jvp(lambda a: (a * constant).sin() / a, (x,), (tangent,))


@pytest.mark.values
@like_cpu
def test_transformer_layers_in_evaluation_take_fast_paths_of_their_own(device):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval().to(device)
    x, is_padding = torch.randn(2, 3, 8).to(device), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        encoded = encoder(x, src_key_padding_mask=is_padding.to(device))
        attended = [encoder.layers[0].self_attn(x, x, x, need_weights=w)[0] for w in (True, False)]
    return encoded[~is_padding], *attended


@pytest.mark.values
@like_cpu
def test_an_operation_that_resizes_its_own_state(device):
    switch = torch.ones(1, dtype=torch.int64, device=device)
    low, high, scale = (torch.empty(size, device=device) for size in (0, 0, 1))
    state = (low, high, scale, switch.int())
    options = (0.1, -128, 127, 0, True, True)
    return [
        torch.fused_moving_avg_obs_fake_quant(grid(device) + n, switch, switch, *state, *options)
        for n in range(3)
    ]


def test_gradients_cross_between_the_host_and_the_device():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (x.to("rgpu").square().cpu() * 3).sum().backward()
    assert holds(x.grad, [6, 12])


@pytest.mark.parametrize("inference", [False, True])
def test_moving_a_module_keeps_its_parameters_and_their_ties(inference):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    before = list(model.parameters())
    model(torch.ones(2)).sum().backward()
    for device in ("rgpu", "cpu"):
        with torch.inference_mode(inference):
            model.to(device)
        assert model[1].weight is model[0].weight
        assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
        assert {p.device.type for p in before} == {p.grad.device.type for p in before} == {device}


def test_assigning_data_shares_memory():
    weight, other = nn.Parameter(torch.zeros(2)), torch.ones(3, device="rgpu")
    weight.data = other
    other += 1
    assert holds(weight, [2, 2, 2])


def test_a_deep_copy_is_separate_and_keeps_its_own_aliases():
    base = grid("rgpu")
    copied, row = copy.deepcopy([base, base[1]])
    row.zero_()
    assert holds(copied[1].sum(), 0) and holds(base[1].sum(), 51)


@pytest.mark.values
def test_printing():
    x = torch.tensor([1.5, -2.0], device="rgpu")
    assert repr(x) == "tensor([ 1.5000, -2.0000], device='rgpu:0')"
    assert f"{x.sum():.1f}" == "-0.5"
    assert "..." in str(torch.zeros(100, 100, device="rgpu"))


def test_addresses_are_aligned_and_never_overlap():
    tensors = [torch.empty(size, dtype=torch.uint8, device="rgpu") for size in (1, 1000, 1 << 20)]
    ranges = sorted((t.data_ptr(), t.data_ptr() + t.numel()) for t in tensors)
    assert all(start and start % 512 == 0 for start, _ in ranges)
    assert ranges[0][1] <= ranges[1][0] and ranges[1][1] <= ranges[2][0]
    assert tensors[1][5:].data_ptr() == tensors[1].data_ptr() + 5
    assert torch.empty(0, device="rgpu").data_ptr() == 0


def test_an_upload_takes_its_snapshot_before_it_returns():
    for size in (10, 3_000_001):
        data = torch.arange(size, dtype=torch.int32)
        there = data.to("rgpu", non_blocking=True)
        data.zero_()
        assert torch.equal(there.cpu(), torch.arange(size, dtype=torch.int32))


def test_views_send_nothing():
    x = grid("rgpu")
    with counting() as added:
        x[1:].t().unsqueeze(0).expand(2, 6, 3).detach().chunk(2)
    assert added["messages"] == 0


def test_factories_follow_the_device_that_they_are_given():
    there, here = grid("rgpu"), grid("cpu")
    assert torch.equal(torch.ones_like(there, device="cpu"), torch.ones(4, 6))
    assert holds(here.new_full((2,), 3, device="rgpu"), [3, 3])
    with torch.device("rgpu"):
        assert holds((torch.ones(7) * torch.tensor(2.0)), [2] * 7)


def test_the_default_dtype_reaches_the_server():
    whole = torch.ones(1, dtype=torch.int64, device="rgpu")
    try:
        for dtype in (torch.float32, torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            assert holds(whole / 3, torch.tensor([1 / 3], dtype=dtype).tolist())
    finally:
        torch.set_default_dtype(torch.float32)


def test_deterministic_mode_reaches_the_server():
    x, place = torch.zeros(2, device="rgpu"), torch.zeros(1, dtype=torch.int64, device="rgpu")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            x.put_(place, x[:1].clone()).cpu()
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_device_module():
    api = torch.rgpu
    count = rig.device_count()
    assert api.is_available() and api.device_count() == count
    assert api.get_device_name() == api.get_device_name("rgpu:0")
    assert (api.get_device_name() == "CPU (test mode)") == (rig.DEVICE == "cpu")
    gc.collect()
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    block = torch.zeros(1 << 20, device="rgpu")
    assert api.memory_allocated() == before + block.nbytes
    del block
    api.empty_cache()
    assert (api.memory_allocated(), api.max_memory_allocated()) == (before, before + (4 << 20))
    with pytest.raises(ValueError, match=f"no device rgpu:{count}"):
        api.synchronize(count)
    with pytest.raises(RuntimeError, match=f"no device rgpu:{count}"):
        torch.zeros(1, device=f"rgpu:{count}")


@pytest.mark.values
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool, torch.complex64])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.new_empty(3),
        lambda x: torch.empty_like(x),
        lambda x: x.new_empty_strided((2, 2), (1, 2)),
        lambda x: torch.empty_permuted((2, 3), (1, 0), dtype=x.dtype, device=x.device),
        lambda x: x.resize_(5),
    ],
)
def test_deterministic_mode_fills_new_memory(make, dtype):
    torch.use_deterministic_algorithms(True)
    try:
        made = [make(torch.zeros(2, dtype=dtype, device=device)) for device in ("rgpu", "cpu")]
    finally:
        torch.use_deterministic_algorithms(False)
    rig.assert_close(*made, equal_nan=True)
