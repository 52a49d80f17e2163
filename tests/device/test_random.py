import copy
import io
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import rgpu
import rig


def draw(device, generator=None):
    options = {"device": device, "generator": generator}
    drawn = (torch.rand(4, **options), torch.randn(20, **options), torch.randperm(9, **options))
    return [tensor.tolist() for tensor in drawn]


@pytest.mark.cpu_server
def test_a_seed_gives_the_numbers_that_it_gives_on_the_servers_device():
    for seed in (1, 2, -5):
        torch.manual_seed(seed)
        assert draw("rgpu") == draw("cpu")


@pytest.mark.cpu_server
def test_a_generator_has_its_own_stream_and_state():
    ours, theirs = torch.Generator("rgpu").manual_seed(5), torch.Generator().manual_seed(5)
    assert draw("rgpu", ours) == draw("cpu", theirs)
    state, twin = ours.get_state(), ours.clone_state()
    torch.manual_seed(9)
    expected = draw("cpu", theirs)
    assert draw("rgpu", ours) == expected == draw("rgpu", twin)
    restored = torch.Generator("rgpu").set_state(state)
    assert draw("rgpu", restored) == expected and restored.initial_seed() == 5


def test_a_generator_of_another_device_is_refused():
    with pytest.raises(RuntimeError, match="Expected a 'rgpu' device type for generator"):
        torch.rand(1, device="rgpu", generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(256, device="rgpu", requires_grad=True)
    with rig.counting() as added:
        out = checkpoint(F.dropout, x, use_reentrant=reentrant)
        out.sum().backward()
    assert added["waits"] == 0
    rig.assert_close(x.grad, out)
    assert rig.holds((out.min() < out.max()), True)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert b"outboard" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "use",
    [
        *(lambda state: state, torch.clone, copy.deepcopy, saved_and_loaded),
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: torch.tensor(state.tolist(), dtype=torch.uint8),
        lambda state: torch.from_numpy(state.numpy()),
        lambda state: torch.stack([state])[0],
        lambda state: torch.Generator("rgpu").set_state(state).get_state(),
        lambda state: rgpu.reset() or state,
    ],
)
@pytest.mark.values
def test_a_saved_state_is_that_of_its_moment_however_it_is_used(use):
    draw("rgpu")
    state = torch.rgpu.get_rng_state()
    expected = draw("rgpu")
    torch.rgpu.set_rng_state(use(state))
    assert draw("rgpu") == expected


@pytest.mark.slow
@pytest.mark.cpu_server
def test_a_seed_set_before_connecting_counts_and_no_seed_differs_each_run():
    source = """
        import sys, torch, rgpu
        if sys.argv[1:]:
            torch.manual_seed(3)
            assert not torch.rgpu.is_initialized()
        print(torch.rand(3, device="rgpu").tolist())
    """
    seeded, first, second = (rig.output_of(rig.python(source, *a)) for a in (["seed"], [], []))
    assert seeded == str(torch.rand(3, generator=torch.Generator().manual_seed(3)).tolist())
    assert first != second


def through_data(state):
    other = torch.zeros(1, dtype=torch.uint8)
    other.data = state
    return other


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "read",
    [
        *(torch.tensor, torch.ByteTensor, torch.as_tensor, torch.from_dlpack),
        *(copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))),
        lambda s: torch.asarray(s, copy=True),
        lambda s: torch.as_tensor(s, device="rgpu").cpu(),
        lambda s: s.as_subclass(torch.Tensor),
        lambda s: torch.nn.Parameter(s, requires_grad=False),
        lambda s: torch.tensor(numpy.asarray(s)),
        lambda s: torch.tensor(list(s)),
        lambda s: torch.tensor([s.tolist()])[0],
        lambda s: torch.empty(0, dtype=torch.uint8).set_(s),
        lambda s: torch.empty(0, dtype=torch.uint8).set_(s.untyped_storage()),
        lambda s: torch.zeros(1, dtype=torch.uint8).new_tensor(s),
        lambda s: torch.cat([s]),
        lambda s: torch.Generator("rgpu").set_state(s).get_state(),
    ],
)
def test_every_way_to_read_a_state_gives_its_bytes(read):
    expected = torch.Generator("rgpu").manual_seed(0).get_state()
    assert read(torch.rgpu.get_rng_state()).tolist() == expected.tolist()


@pytest.mark.parametrize("read", [torch.utils.dlpack.to_dlpack, lambda s: through_data(s).tolist()])
def test_a_way_to_a_states_memory_that_passes_pytorch_by_raises(read):
    with pytest.raises(RuntimeError, match=r"Use state\.clone"):
        read(torch.rgpu.get_rng_state())


@pytest.mark.cuda_server
def test_a_generators_offset_can_be_read_and_set():
    generator = torch.Generator("rgpu").manual_seed(5).set_offset(8)
    assert (generator.initial_seed(), generator.get_offset()) == (5, 8)
