"""How a session ends, what its client is told, and that its neighbours do not notice."""

import concurrent.futures
import signal
import weakref

import pytest
import torch

import late
import rgpu
import rig
from outboard.device.session import current
from proxy import Proxy

HOLD = """
    import torch, rgpu
    x = torch.tensor(4.0).to("rgpu")
    print(x.item()); input()
    print(x.copy_(torch.tensor(8.0)).item())
"""


def assert_lost(tensor, words):
    for use in (tensor.tolist, tensor.tolist, tensor.neg):
        with pytest.raises(rgpu.SessionLost, match=rf"(?s){words}.*rgpu.reset\(\).*checkpoint"):
            use()
    assert not torch.rgpu.is_available()


@pytest.mark.slow
def test_a_killed_clients_session_is_kept_for_the_grace_and_a_clean_exit_ends_it_at_once():
    with rig.serving(RGPU_SESSION_GRACE=1.5, RGPU_SESSION_KEEP=0) as server:
        with rig.running(HOLD, RGPU_OPSERVER=server.address) as client:
            client.kill()
        rig.wait_until(lambda: "ended" in server.log())
        with rig.running(HOLD, RGPU_OPSERVER=server.address) as client:
            client.communicate("\n")
        rig.wait_until(lambda: server.log().count("ended") == 2)
        assert not server.sessions()
        events = [line.partition(" session ")[2] for line in server.log().splitlines()[2:]]
    starts = [
        *(
            "1 opened for 127.0.0.1",
            "1 disconnected; kept for 1.5 s",
            "1 ended: its client was away",
        ),
        *("2 opened", "2 ended: the client left"),
    ]
    assert all(event.startswith(start) for event, start in zip(events, starts, strict=True))


def test_with_no_parking_an_outage_longer_than_the_grace_loses_the_session(connect):
    with rig.serving("--keep=0", RGPU_SESSION_GRACE=0.5) as server, Proxy(server.port) as proxy:
        connect(proxy.address)
        x = torch.ones(4, device="rgpu")
        proxy.server_port = None
        proxy.cut()
        rig.wait_until(lambda: not server.sessions())
        proxy.server_port = server.port
        assert_lost(x, "grace period of 0.5 s")
        assert not server.sessions()  # A failed resume makes nothing.


@pytest.mark.slow
@pytest.mark.parametrize(("token", "words"), [(rig.TOKEN, "restarted"), ("new", "token is wrong")])
def test_a_restarted_server_is_named(proxy, token, words):
    x = torch.ones(4, device="rgpu")
    with rig.serving(RGPU_TOKEN=token) as restarted:
        proxy.server_port = restarted.port
        proxy.cut()
        assert_lost(x, words)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_parks_nothing_tells_its_clients_and_leaves_no_orphans(connect, how):
    with rig.serving("--keep=0") as server:
        connect(server.address)
        x, [session] = torch.ones(4, device="rgpu"), server.sessions()
        server.process.send_signal(how)
        assert server.process.wait(rig.PATIENCE) == (0 if how == signal.SIGTERM else -how)
    rig.wait_until(lambda: rig.is_gone(session))
    assert_lost(x, "the server was stopped")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [
        (signal.SIGSEGV, "crashed .Segm"),
        (signal.SIGKILL, "killed"),
        (signal.SIGUSR1, "told to stop"),
    ],
)
def test_one_sessions_end_does_not_touch_another(own_server, how, words):
    x = torch.ones(4, device="rgpu")
    [session] = own_server.sessions()
    with rig.running(HOLD, RGPU_OPSERVER=own_server.address) as neighbour:
        session.send_signal(how)
        rig.wait_until(lambda: rig.is_gone(session))
        assert_lost(x, words)
        assert neighbour.communicate("\n") == ("8.0\n", "")


@pytest.mark.values
def test_reset_starts_afresh_and_old_tensors_keep_raising(own_server):
    old, generator = torch.ones(4, device="rgpu"), torch.Generator("rgpu").manual_seed(1)
    first = torch.rand(2, device="rgpu", generator=generator).tolist()
    late.fail(old)  # Its failure goes with the session.
    [session] = own_server.sessions()
    rgpu.reset()
    rig.wait_until(lambda: rig.is_gone(session))
    new = torch.zeros(4, device="rgpu")
    for use in (
        old.tolist,
        lambda: new.add_(old),
        lambda: old + new,
        lambda: old.copy_(torch.ones(4)),
    ):
        with pytest.raises(rgpu.SessionLost, match=r"rgpu.reset\(\) ended"):
            use()
    assert new.tolist() == [0] * 4 and torch.rgpu.memory_allocated() == 16
    assert torch.rand(2, device="rgpu", generator=generator).tolist() == first


def test_reset_ends_a_session_that_is_stuck(own_server):
    [session] = own_server.sessions()
    session.suspend()
    rgpu.reset()
    rig.wait_until(lambda: rig.is_gone(session))


@pytest.mark.slow
def test_the_server_has_a_limit_on_sessions(connect):
    with rig.serving("--max-sessions", "1") as server:
        connect(server.address)
        assert "limit of 1 sessions" in rig.python(HOLD, RGPU_OPSERVER=server.address).stderr
        rgpu.reset()
        assert torch.ones(1).to("rgpu").item() == 1


@pytest.mark.values
def test_a_neighbours_seed_does_not_touch_this_session():
    torch.manual_seed(1)
    expected = torch.rand(3, device="rgpu").tolist()
    torch.manual_seed(1)
    torch.rgpu.synchronize()
    rig.output_of(
        rig.python("import torch, rgpu; torch.manual_seed(2); torch.rand(1, device='rgpu')")
    )
    assert torch.rand(3, device="rgpu").tolist() == expected


@pytest.mark.slow
def test_ctrl_c_ends_the_session_at_once():
    with rig.serving() as server, rig.running(HOLD, RGPU_OPSERVER=server.address) as client:
        client.send_signal(signal.SIGINT)
        rig.wait_until(lambda: "ended: the client left" in server.log())


RECIPE = """
    import torch, rgpu
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor([1.0, 2.0], device=x.device)

    def make_model():
        return torch.compile(Model(2, 2), backend=rgpu.compile_backend(compiler="eager"))

    def train(model, pause):
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(4):
            (loss := model(torch.ones(2, device="rgpu")).sum()).backward()
            optimizer.step()
            if step == 1:
                torch.save(model.state_dict(), "last.pt")
            if step == 2:
                print(loss.item()), pause()
        loss.item()

    model = make_model().to("rgpu")
    try:
        train(model, input)
    except rgpu.SessionLost:
        rgpu.reset()
        model = make_model().to("rgpu")
        model.load_state_dict(torch.load("last.pt"))
        print(model(torch.ones(2, device="rgpu")).sum().item())
        train(model, list)
"""


@pytest.mark.slow
@pytest.mark.values
def test_the_manuals_recipe_restores_a_compiled_model(own_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rgpu.reset()
    rig.wait_until(lambda: not own_server.sessions())
    with rig.running(RECIPE) as client:
        own_server.sessions()[0].kill()
        output, errors = client.communicate("\n", rig.PATIENCE)
    assert client.returncode == 0 and len(output.split()) == 2, errors


@pytest.mark.slow
def test_a_new_session_waits_for_a_lost_server_to_start_again(connect, capsys):
    with rig.serving("--keep=0") as server:
        connect(server.address)
    with pytest.raises(rgpu.SessionLost):
        torch.rgpu.synchronize()
    rgpu.reset()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        restored = pool.submit(lambda: torch.ones(1).to("rgpu").item())
        with rig.serving("--port", str(server.port)):
            assert restored.result() == 1
    assert "Waiting for the server" in capsys.readouterr().err


def test_what_a_session_has_learnt_ends_with_it(connect, server):
    ended, stale = weakref.ref(current()), torch.ones(1, device="rgpu")
    connect(server.address)
    assert ended() is None
    with pytest.raises(rgpu.SessionLost):
        stale.item()
    assert not current().is_loss_reported  # Or its last work would go unchecked at the exit.
