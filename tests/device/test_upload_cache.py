import io
import os
import shutil
import time

import pytest
import torch
from torch import nn

import rgpu
import rig
from outboard.server.memory import upload_cache
from outboard.wire.caching import key_of
from proxy import Proxy

pytestmark = pytest.mark.usefixtures("every_read_asks")

MEGABYTE = 1 << 20


def as_weights(tensor):
    return nn.Parameter(tensor.to("rgpu")).detach()


@pytest.fixture(scope="module")
def caching(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with rig.serving("--cache-gb", "0.05", XDG_CACHE_HOME=folder) as server:
        server.entries = lambda: sorted(folder.glob("outboard/uploads/*/*"))
        yield server


@pytest.fixture
def send(caching, connect):
    """A function that sends a tensor in a new session, and gives the share that travelled."""
    for entry in caching.entries():
        entry.unlink()

    def send(tensor, address=caching.address):
        connect(address)
        with rig.counting() as added:
            assert torch.equal(as_weights(tensor).cpu(), tensor)
        return added["bytes_out"] / tensor.nbytes

    return send


def test_only_what_has_changed_is_sent_again(send, caching):
    weights = torch.randn(2 * MEGABYTE + 5)
    assert send(weights) > 1 and send(weights) < 0.001
    weights[-MEGABYTE // 2] += 1
    assert 0.12 < send(weights) < 0.13
    assert caching.entries()[0].parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]),
        lambda path: path.write_bytes(b""),
    ],
)
def test_a_damaged_entry_is_sent_again_and_mended(send, caching, spoil):
    weights = torch.randn(10 * MEGABYTE)
    send(weights)
    for entry in caching.entries()[::7]:
        spoil(entry)
    assert send(weights) > 0.1 and "is damaged" in caching.log()
    assert send(weights) < 0.001


def test_an_entry_that_goes_during_a_session_is_sent_again(send, caching, connect):
    weights = torch.randn(MEGABYTE)
    send(weights)
    connect(caching.address)
    caching.entries()[1].unlink()
    assert torch.equal(as_weights(weights).cpu(), weights)


def test_a_cut_among_cached_pieces_loses_nothing(send, caching, connect):
    weights = torch.randn(4 * MEGABYTE)
    send(weights)
    with Proxy(caching.port) as proxy:
        connect(proxy.address)
        proxy.after("up", 500, proxy.cut)
        assert torch.equal(as_weights(weights).cpu(), weights) and proxy.traps_sprung == 1
        rgpu.reset()


def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago(send, caching):
    first, second, third = torch.randn(3, 5 * MEGABYTE)
    for weights in (first, second, first, third):
        send(weights)
    assert sum(entry.stat().st_size for entry in caching.entries()) <= 50e6
    assert send(first) < 0.001 and send(second) > 0.5


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)))
    model.register_buffer("table", torch.randn(300, 256))
    return model


def empty_model():
    with torch.device("meta"):
        return new_model().to_empty(device="rgpu")


def moved(state):
    return {name: value.to("rgpu") for name, value in state.items()}


def as_views_of_one_upload(state):
    flat = torch.cat([value.flatten() for value in state.values()]).to("rgpu")
    parts = flat.split([value.numel() for value in state.values()])
    return {name: part.view_as(state[name]) for name, part in zip(state, parts, strict=True)}


def by_data(state):
    for parameter in (model := new_model()).parameters():
        parameter.data = parameter.data.to("rgpu")
    model.table = model.table.to("rgpu")


def into_the_tables(state):
    model = new_model()
    for name, value in moved(state).items():
        path, _, last = name.rpartition(".")
        owner = model.get_submodule(path)
        (owner._parameters if path else owner._buffers)[last] = value
    model.eval()


def after_training_another(state):
    nn.Linear(2, 2).to("rgpu")(torch.ones(2, device="rgpu")).sum().backward()
    empty_model().load_state_dict(moved(state))


def joined(state):
    """As transformers loads a mixture of experts."""
    halves = [
        [v.to("rgpu") for k, v in state.items() if k.endswith(end)] for end in ("weight", "bias")
    ]
    nn.Parameter(torch.cat([torch.stack(halves[0]), torch.stack(halves[1])[:, None]], 1))
    nn.Identity().register_buffer("table", state["table"].to("rgpu").t().contiguous())


def scripted(state):
    torch.jit.save(torch.jit.script(new_model()), file := io.BytesIO())
    torch.jit.load(io.BytesIO(file.getvalue()), map_location="rgpu")


LOADERS = {
    "converted": lambda state: empty_model().load_state_dict(
        {name: value.to("rgpu").half().clone() for name, value in state.items()}
    ),
    "joined": joined,
    "scripted": scripted,
    "to": lambda state: new_model().to("rgpu"),
    "frozen, in half": lambda state: new_model().requires_grad_(False).to("rgpu").half(),
    "from the cpu": lambda state: empty_model().load_state_dict(state),
    "from the device": lambda state: empty_model().half().load_state_dict(moved(state)),
    "assigned": lambda state: new_model().load_state_dict(moved(state), assign=True),
    "views": lambda state: empty_model().load_state_dict(as_views_of_one_upload(state)),
    "data": by_data,
    "tables": into_the_tables,
    "later": after_training_another,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_however_a_model_is_loaded_its_second_run_sends_under_a_hundredth(
    load, send, caching, connect
):
    state, shares = new_model().state_dict(), []
    for _ in range(2):
        connect(caching.address)
        with rig.counting() as added:
            load(state)
            torch.rgpu.synchronize()
        shares.append(added["bytes_out"] / sum(value.nbytes for value in state.values()))
    assert shares[0] > 1 and shares[1] < 0.01


def set_as_data(data):
    torch.zeros(1, device="rgpu", requires_grad=True).data = data.to("rgpu")


INPUTS = {
    "first of all": lambda data: data.to("rgpu"),
    "with a gradient": lambda data: data.requires_grad_().to("rgpu").sum().backward(),
    "optimized": lambda data: torch.optim.SGD([data.to("rgpu").requires_grad_()]).step(),
    "into a plain tensor": lambda data: torch.empty_like(data, device="rgpu").copy_(data),
    "as an attribute": lambda data: setattr(nn.Identity(), "batch", data.to("rgpu")),
    "a few rows as a parameter": lambda data: nn.Parameter(data.to("rgpu")[:2]),
    "a row into a buffer": lambda data: empty_model().table[0].copy_(data.to("rgpu")[0]),
    "converted": lambda data: nn.Parameter(data.to("rgpu").half()[:2]),
    "overwritten": lambda data: nn.Parameter(data.to("rgpu").half().normal_()),
    "its mean": lambda data: nn.Parameter(data.to("rgpu").double().mean(0)),
    "as data": set_as_data,
}


@pytest.mark.parametrize("use", INPUTS.values(), ids=INPUTS)
def test_inputs_are_not_kept(use, send, caching, connect):
    connect(caching.address)
    use(torch.randn(4096, 256))
    torch.rgpu.synchronize()
    assert caching.entries() == []


def test_a_buffer_that_changes_at_each_step_is_not_kept_each_time(send, caching, connect):
    connect(caching.address)
    overwritten, replaced = empty_model(), empty_model()
    for _ in range(20):
        overwritten.table.copy_(torch.randn(300, 256))
        replaced.table = torch.randn(300, 256).to("rgpu")
    torch.rgpu.synchronize()
    assert 2 <= len(caching.entries()) <= 8


def test_a_steady_step_sends_nothing_for_the_cache(caching, server, connect):
    counts = []
    for address in (caching.address, server.address):
        connect(address)
        model = new_model().to("rgpu")
        for _ in range(4):
            with rig.counting() as added:
                model(torch.randn(64, 256).double().to("rgpu").float()).sum().backward()
        counts.append(added["messages"])
    assert counts[0] == counts[1]


def test_unused_entries_expire(send, caching):
    old, recent = torch.randn(2, MEGABYTE // 4)
    send(old)
    (entry,) = caching.entries()
    send(recent)
    os.utime(entry, (0, time.time() - upload_cache.MAX_UNUSED_SECONDS - 60))
    assert send(recent) < 0.01 and not entry.exists()


def test_a_new_server_expires_the_caches_of_other_tokens_and_nothing_else(tmp_path):
    paths = [
        tmp_path / "outboard/uploads" / name / "old" for name in ("served-" + "0" * 16, "mine")
    ]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
        os.utime(path, (0, 0))
    with rig.serving(XDG_CACHE_HOME=tmp_path):
        rig.wait_until(lambda: not paths[0].exists())
    assert paths[1].exists()


def fill_together(folder, limit_bytes):
    sessions = [upload_cache.UploadCache(folder, limit_bytes) for _ in range(8)]
    for each in sessions * 12:
        each.keep(os.urandom(MEGABYTE))
    return sum(entry.stat().st_size for entry in folder.iterdir())


def test_the_limit_holds_for_all_sessions_together(tmp_path):
    assert 24 * MEGABYTE < fill_together(tmp_path / "outboard/uploads/x", 32 << 20) <= 32 << 20


def test_the_disks_reserve_holds_for_all_sessions_together(tmp_path):
    with rig.small_disk(tmp_path, upload_cache.MIN_FREE_BYTES + 10 * MEGABYTE):
        assert fill_together(tmp_path / "outboard/uploads/x", 1 << 30) >= 9 * MEGABYTE
        assert shutil.disk_usage(tmp_path).free >= upload_cache.MIN_FREE_BYTES


@pytest.mark.parametrize("size", [1024, 4097, MEGABYTE + 3, MEGABYTE + 9])
def test_both_sides_give_a_piece_the_same_key(size, send, caching, connect):
    data = torch.randint(256, (size,), dtype=torch.uint8)
    for _ in range(2):
        connect(caching.address)
        with rig.counting() as added:
            nn.Identity().register_buffer("table", data.to("rgpu"))
            torch.rgpu.synchronize()
    assert added["cached_bytes"] == size
    assert key_of(data[:MEGABYTE].numpy().tobytes()).hex() in {e.name for e in caching.entries()}


def test_a_full_disk_only_turns_the_cache_off(connect, tmp_path):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99999, 99999))"
    with rig.serving(
        "--cache-gb", "1", command=rig.command_of(limit), XDG_CACHE_HOME=tmp_path
    ) as server:
        connect(server.address)
        weights = torch.randn(MEGABYTE)
        assert torch.equal(as_weights(weights).cpu(), weights)
        rig.wait_until(lambda: "upload cache is off" in server.log())
        assert not list(tmp_path.glob("outboard/uploads/*/*"))
        rgpu.reset()
