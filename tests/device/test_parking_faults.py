"""A parked session comes back whole, or its program is told why not. Nothing is left behind."""

import contextlib
import dataclasses
import os
import pty
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import rgpu
import rig
from outboard import parked
from proxy import Proxy

DATA = torch.arange(800_000, dtype=torch.int32)
HOLD = """
    import torch, rgpu
    x = torch.ones(4, device="rgpu")
    print(x.sum().item(), flush=True); input()
"""
# It stops for good at the second piece of a session's data, until it is killed.
STALLING = """
import time
from outboard.server.session import snapshot
pieces = snapshot._pieces
def stalling(storages):
    yield next(pieces(storages))
    print("stalled", flush=True)
    time.sleep(300)
snapshot._pieces = stalling
pass"""


class Host:
    """One address, behind which servers come and go. They share a disk."""

    def __init__(self, proxy, disk, connect):
        self.proxy, self.disk, self.connect = proxy, disk, connect
        self.folder = disk / "outboard/parked/served"

    @contextlib.contextmanager
    def serving(self, *options, **how):
        with rig.serving(*options, XDG_DATA_HOME=self.disk, **how) as server:
            self.proxy.server_port = server.port
            yield server

    def hold(self, **variables):
        self.connect(self.proxy.address, **variables)
        tensor = DATA.to("rgpu")
        torch.rgpu.synchronize()
        return tensor

    def files(self):
        return sorted(path.suffix for path in self.disk.rglob("*") if path.is_file())

    def entry(self):
        (entry,) = parked.entries(self.folder)
        return entry


@pytest.fixture
def host(tmp_path, connect):
    with Proxy(None) as proxy:
        yield Host(proxy, tmp_path, connect)


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    disk = tmp_path_factory.mktemp("disk")
    with rig.serving(XDG_DATA_HOME=disk) as server, Proxy(server.port) as proxy:
        yield server, proxy, disk


@pytest.fixture
def running(lasting, connect):
    """A host whose server stays, for the tests that need no other."""
    server, proxy, disk = lasting
    host = Host(proxy, disk, connect)
    host.server = server
    yield host
    rgpu.reset()
    rig.wait_until(lambda: not (server.sessions() or host.files()))


def assert_lost(tensor, words):
    for _ in range(2):
        with pytest.raises(rgpu.SessionLost, match=words) as raised:
            tensor.cpu()
        assert not isinstance(raised.value, rgpu.SessionUnreachable)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_it_comes_back_to_a_restarted_server_and_is_private_meanwhile(host, how):
    with host.serving() as server:
        x, (session,) = host.hold(RGPU_RECONNECT_SECONDS=0.2), server.sessions()
        server.process.send_signal(how)
        rig.wait_until(lambda: rig.is_gone(session))
    assert host.files() == [".json", ".session"]
    assert not any(path.stat().st_mode & 0o077 for path in host.disk.rglob("*"))
    with pytest.raises(rgpu.SessionUnreachable, match="is parked, and no server"):
        x.cpu()
    with host.serving():
        assert torch.equal(x.cpu(), DATA) and host.files() == []


@pytest.mark.slow
def test_a_server_that_is_killed_while_it_parks_leaves_only_the_reason(host):
    with host.serving(command=rig.command_of(STALLING)) as server:
        x, (session,) = host.hold(), server.sessions()
        server.process.terminate()
        rig.wait_until(lambda: "stalled" in server.log())
        server.process.kill(), session.kill()
    with host.serving():
        assert_lost(x, "could not be parked: its process was killed before it was all written")
        rig.wait_until(lambda: host.files() == [])


@pytest.mark.slow
def test_a_server_that_is_killed_while_it_restores_loses_nothing(host):
    with host.serving():
        x = host.hold(RGPU_RECONNECT_SECONDS=0.2)
    with host.serving(command=rig.command_of(STALLING)) as server:

        def kill():
            rig.wait_until(lambda: "stalled" in server.log())
            time.sleep(1)  # Restoring counts against no limit.
            victims.extend([server.process, *server.sessions()])
            for process in victims:
                process.kill()

        victims = []
        threading.Thread(target=kill).start()
        with pytest.raises(rgpu.SessionUnreachable):
            x.cpu()
        assert len(victims) == 2
    with host.serving():
        assert torch.equal(x.cpu(), DATA)


@pytest.mark.slow
def test_ctrl_c_again_gives_up_on_parking(host):
    with host.serving(command=rig.command_of(STALLING)) as server:
        x = host.hold()
        server.process.send_signal(signal.SIGINT)
        rig.wait_until(lambda: "Ctrl-C gives them up" in server.log())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0 and host.files() == [".json"]
    with host.serving():
        assert_lost(x, "killed before it was all written")


@pytest.mark.slow
def test_work_that_does_not_end_in_time_is_named(host):
    short = "from outboard.server.session import watchers; watchers.LAST_FRAME_SECONDS = 0.5"
    stuck = "from outboard.server.commands.events import Events; import time"
    stuck += "; Events.perform = lambda *_: (print('stuck', flush=True), time.sleep(300))"
    with host.serving(command=rig.command_of(f"{short}; {stuck}")) as server:
        x = host.hold()
        torch.rgpu.Event(enable_timing=True).record()
        rig.wait_until(lambda: "stuck" in server.log())
    assert_lost(x, "too little time: an operation was still running")


@pytest.mark.slow
@pytest.mark.parametrize("is_full", [False, True], ids=["small", "with no room for a record"])
def test_too_little_disk_is_named(host, is_full):
    with rig.small_disk(host.disk, 1 << 20), host.serving() as server:
        with contextlib.suppress(OSError):
            (host.disk / "filler").write_bytes(bytes(is_full << 21))
        x = host.hold()
        rig.park(server)
        assert_lost(x, "No space left" if is_full else "too little disk space for its 3 MiB")
        assert not {".session", ".draft"} & set(host.files())


@pytest.mark.slow
def test_the_total_on_disk_has_a_limit_and_no_other_session_pays(host):
    limit = "from outboard.server.session import snapshot; snapshot.MAX_TOTAL_BYTES = 2 << 20"
    with (
        host.serving(command=rig.command_of(limit)) as server,
        rig.running(
            HOLD + "    print((x + 1).shape, x.cpu().shape)", RGPU_OPSERVER=server.address
        ) as small,
    ):
        rig.park(server)
        x = host.hold()
        rig.park(server)
        assert_lost(x, "would pass their limit of 2 MiB")
        assert "Restored" in small.communicate("\n")[1] and small.returncode == 0


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "its size": lambda entry: flip(entry.data, 0),
    "a plan": lambda entry: flip(entry.data, 30),
    "a tensor": lambda entry: flip(entry.data, -1000),
    "its end": lambda entry: os.truncate(entry.data, entry.size_bytes() - 1),
    "all of it": lambda entry: os.truncate(entry.data, 0),
    "an addition": lambda entry: os.truncate(entry.data, entry.size_bytes() + 1),
    "its record": lambda entry: entry.data.with_suffix(".json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(running, damage):
    x = running.hold()
    rig.park(running.server)
    damage(running.entry())
    assert_lost(x, "is damaged")


def test_an_old_copy_is_not_restored_again(running):
    x = running.hold()
    rig.park(running.server)
    kept = {path: path.read_bytes() for path in running.folder.iterdir()}
    x.copy_(DATA + 1).cpu()
    torch.rgpu.synchronize()
    rig.park(running.server)
    for path, data in kept.items():
        path.write_bytes(data)
    assert_lost(x, "lost")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"torch": "1.0"}, "parked by torch 1.0"),
        ({"code": "0"}, "another release of outboard"),
        ({"gpus": 9}, "needs 9"),
    ],
)
def test_a_server_that_cannot_restore_it_says_why_and_leaves_it(running, change, words):
    x = running.hold()
    rig.park(running.server)
    record = running.entry().read()
    running.entry().write(dataclasses.replace(record, **change))
    with pytest.raises(rgpu.SessionUnreachable, match=words):
        x.cpu()
    running.entry().write(record)
    assert torch.equal(x.cpu(), DATA)


@pytest.mark.slow
def test_it_waits_for_room_on_the_device(host):
    with host.serving():
        x = host.hold(RGPU_RECONNECT_SECONDS=2)
        large = torch.empty(200 << 20, dtype=torch.uint8, device="rgpu")
        torch.rgpu.synchronize()
    with (
        host.serving("--memory-fraction", "0.0001"),
        pytest.raises(rgpu.SessionUnreachable, match=r"could not restore it.*memory"),
    ):
        x.cpu()
    with host.serving():
        assert torch.equal(x.cpu(), DATA) and large[:1].cpu().shape == (1,)


@pytest.mark.slow
def test_it_expires_unasked_and_a_keep_of_0_parks_nothing(host):
    with host.serving("--keep", "1", RGPU_SESSION_KEEP="0") as server:
        x = host.hold()
        rig.park(server)
        rig.wait_until(lambda: "parked for 1 s" in server.log() and not host.files())
        assert_lost(x, "RGPU_SESSION_KEEP")
    with host.serving(RGPU_SESSION_KEEP="0"):
        x = host.hold()
    assert host.files() == []
    assert_lost(x, "the server was stopped")


def test_a_reset_deletes_it(running):
    running.hold()
    rig.park(running.server)
    assert running.files()
    rgpu.reset()
    assert not running.files()


def test_a_clean_exit_deletes_it(running):
    with rig.running(HOLD, RGPU_OPSERVER=running.server.address) as client:
        rig.park(running.server)
        assert running.files()
        assert client.communicate("\n") == ("", "") and not running.files()


@pytest.mark.slow
@pytest.mark.parametrize("is_parked", [False, True])
def test_outboard_run_ends_the_session_of_a_program_that_dies(running, is_parked):
    source = textwrap.dedent(HOLD) + "import os; os.kill(os.getpid(), 9)"
    command = [*rig.OUTBOARD, "run", "--server", running.server.address, "--", sys.executable]
    with psutil.Popen([*command, "-c", source], stdin=-1, stdout=-1, text=True) as run:
        assert run.stdout.readline()
        if is_parked:
            rig.park(running.server)
        run.communicate("\n")
    assert run.returncode == 137 and not running.files()
    rig.wait_until(lambda: not running.server.sessions())


@pytest.mark.slow
def test_a_terminal_gets_a_bar_for_a_large_session(host):
    slow = STALLING.replace(
        "time.sleep(300)", "time.sleep(1); yield from list(pieces(storages))[1:]"
    )
    source = textwrap.dedent(HOLD) + "rgpu_progress.MIN_RESTORED_BYTES = 0; x.cpu()"
    source = f"from outboard.device.session import progress as rgpu_progress\n{source}"
    screen, terminal = pty.openpty()
    with host.serving(command=rig.command_of(slow)) as server:
        variables = rig.environment(RGPU_OPSERVER=server.address, NO_COLOR=None, TERM="xterm")
        command = [sys.executable, "-c", source]
        with psutil.Popen(command, stdin=-1, stdout=-1, stderr=terminal, env=variables) as client:
            client.stdout.readline()
            rig.park(server)
            client.communicate(b"\n")
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert "Restoring the session" in shown and "Restored the session" in shown


@pytest.mark.slow
@pytest.mark.values
def test_a_custom_operation_is_parked_unless_it_keeps_state(host, tmp_path_factory, monkeypatch):
    module = Path(tmp_path_factory.mktemp("ops"), "parking_ops.py")
    module.write_text(
        textwrap.dedent("""
        import torch
        calls = 0
        @torch.library.custom_op("parking::add", mutates_args=())
        def add(x: torch.Tensor, counts: bool) -> torch.Tensor:
            global calls
            calls += counts
            return x + calls
        add.register_fake(lambda x, counts: torch.empty_like(x))
        """)
    )
    monkeypatch.syspath_prepend(module.parent)
    from parking_ops import add

    with host.serving("--import", str(module)) as server:
        x = host.hold()
        add(x, False).cpu()
        rig.park(server)
        assert torch.equal(add(x, True).cpu(), DATA + 1)
        rig.park(server)
        assert_lost(x, "keeps state of its own, in parking_ops.calls")
