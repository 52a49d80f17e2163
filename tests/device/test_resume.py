"""A bad link costs time, and nothing else."""

import concurrent.futures
import os
import random
import socket
import time

import pytest
import torch
from torch import nn

import late
import rgpu
import rig
from outboard.device.core import core
from outboard.wire.frames import HEADER, Kind

pytestmark = pytest.mark.usefixtures("every_read_asks")


def pattern(megabytes, device="cpu"):
    """Data in which a lost, repeated or moved piece shows."""
    return torch.arange(megabytes << 18, dtype=torch.int32, device=device).mul_(1103515245)


def train(before_each_round):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.2), nn.Linear(32, 1)).to("rgpu")
    optimizer = torch.optim.Adam(model.parameters())
    for number in range(20):
        before_each_round(number)
        for _ in range(4):
            loss = model(torch.randn(32, 64).to("rgpu")).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.values
def test_twenty_cuts_leave_the_weights_bit_identical_and_each_is_told_once(proxy, capfd):
    dice = random.Random(0)

    def set_trap(number):
        way, most_bytes = ("down", 200) if number % 2 else ("up", 30_000)
        proxy.after(way, dice.randrange(most_bytes), proxy.cut)

    assert train(set_trap) == train(lambda _: None)
    assert (
        proxy.traps_sprung == 20 == capfd.readouterr().err.count(f"link to {proxy.address} broke")
    )


@pytest.mark.parametrize("way", ["up", "down"])
def test_cuts_in_a_large_transfer_lose_nothing(proxy, way):
    def cut_and_set_again():
        proxy.cut()
        if proxy.traps_sprung < 3:
            proxy.after(way, 45_000_001, cut_and_set_again)

    data = pattern(200)
    proxy.after(way, 45_000_001, cut_and_set_again)
    there = data.to("rgpu")
    assert rig.holds((there == pattern(200, "rgpu")).all(), True) and torch.equal(there.cpu(), data)
    assert proxy.traps_sprung == 3


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.values
def test_a_reply_that_was_lost_holds_the_value_from_when_it_was_asked_for(proxy, size):
    def lost_replies():
        data, at, count = proxy.swallowed["down"], 0, 0
        while at + HEADER.size <= len(data):
            kind, body_bytes, *_ = HEADER.unpack(data[at : at + HEADER.size])
            at, count = at + HEADER.size + body_bytes, count + (kind == Kind.REPLY)
        return count

    x, seen = torch.zeros(size, device="rgpu").add_(1).sub_(1), []
    torch.rgpu.synchronize()
    proxy.go_silent("down")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: seen.append(x.cpu()))
        rig.wait_until(lambda: lost_replies() == 1)
        x += 1
        pool.submit(torch.rgpu.synchronize)
        rig.wait_until(lambda: lost_replies() == 2)  # So the server has run the write.
        assert not seen and proxy.connections == 1
        proxy.cut()
    assert seen[0].max() == 0 and x.min().item() == 1


def test_a_failure_that_was_lost_in_a_cut_still_names_its_line(proxy):
    x = torch.ones(2, device="rgpu")
    proxy.after("down", 40, proxy.cut)
    late.fail(x)
    with pytest.raises(rgpu.RemoteError, match=f"late::fail at {__file__}:"):
        torch.rgpu.synchronize()
    assert proxy.traps_sprung == 1


def test_work_goes_on_through_an_outage(proxy, server, capfd):
    total = torch.zeros(1, device="rgpu")
    proxy.server_port = None
    proxy.cut()
    for _ in range(100):
        total += 1
    said = []
    rig.wait_until(lambda: said.append(capfd.readouterr().err) or "Reconnecting" in "".join(said))
    proxy.server_port = server.port
    assert rig.holds(total, [100])
    assert "".join([*said, capfd.readouterr().err]).count("rgpu:") == 1


def test_a_call_gives_up_in_a_long_outage_and_a_later_one_finds_the_session(proxy, server, connect):
    connect(proxy.address, RGPU_RECONNECT_SECONDS=0)
    x, target = (
        torch.arange(4.0).to("rgpu"),
        torch.zeros(40 << 18, dtype=torch.int32, device="rgpu"),
    )
    torch.rgpu.synchronize()
    proxy.server_port = None
    proxy.cut()
    x += 1
    for wait in (x.tolist, x.nonzero, lambda: target.copy_(pattern(40))):
        with pytest.raises(rgpu.SessionUnreachable, match=r"(?s)in 0 s.*may still exist"):
            wait()
    proxy.server_port = server.port
    assert rig.holds(x, [1, 2, 3, 4]) and issubclass(rgpu.SessionUnreachable, rgpu.SessionLost)
    with pytest.raises(rgpu.RemoteError, match="interrupted halfway"):
        target.cpu()
    assert torch.equal(target.copy_(pattern(40)).cpu(), pattern(40))


@pytest.mark.slow
def test_time_asleep_does_not_count_against_a_call(proxy, server):
    source = """
        import torch, rgpu
        x = torch.ones(1, device="rgpu")
        print(x.item()); input()
        print(x.add_(1).cpu().shape)
    """
    with rig.running(source, RGPU_OPSERVER=proxy.address, RGPU_RECONNECT_SECONDS=6) as client:
        proxy.server_port = None
        proxy.cut()
        print(file=client.stdin, flush=True)
        assert "Reconnecting" in client.stderr.readline()
        time.sleep(1)
        client.suspend()
        time.sleep(6)
        client.resume()
        time.sleep(1.5)  # Long enough for the attempts that a call is owed.
        proxy.server_port = server.port
        assert client.communicate(timeout=rig.PATIENCE)[0] == "torch.Size([1])\n"


@pytest.mark.slow
@pytest.mark.parametrize("ways", [("up", "down"), ("up",)], ids="-".join)
def test_a_silent_link_is_replaced(proxy, ways):
    x = torch.ones(4, device="rgpu")
    torch.rgpu.synchronize()
    proxy.go_silent(*ways)
    assert rig.holds(x.add_(1).sum(), 8) and proxy.connections == 2


def test_a_slow_link_costs_only_the_waits(proxy):
    proxy.delay_seconds = 0.1
    total = torch.zeros(1, device="rgpu")
    with rig.counting() as added:
        for _ in range(2000):
            total += torch.ones(1).to("rgpu")
        assert rig.holds(total, [2000])
    assert (added["waits"], added["stalls"], proxy.connections) == (1, 0, 1)


@pytest.mark.cpu_server
@pytest.mark.slow
def test_a_long_kernel_and_a_paused_client_are_not_a_dead_link(connect):
    paused = """
        import torch, rgpu
        x = torch.ones(1, device="rgpu")
        print(x.item()); input()
        print(x.add_(1).item())
    """
    slow_kernel = (
        "import time, torch; library = torch.library.Library('aten', 'IMPL');"
        "library.impl('_masked_scale', lambda x, mask, s: time.sleep(s) or x.clone(), 'CPU')"
    )
    with (
        rig.serving(command=rig.command_of(slow_kernel), RGPU_SESSION_GRACE=1) as server,
        rig.running(paused, RGPU_OPSERVER=server.address) as client,
    ):
        connect(server.address)
        client.suspend()
        x, start = torch.ones(1, device="rgpu"), time.monotonic()
        assert rig.holds(torch._masked_scale(x, x.byte(), 14), [1])
        assert time.monotonic() - start > 13  # Longer than the silence that a link may keep.
        client.stdin.write("\n")
        client.stdin.flush()
        client.resume()
        assert client.communicate() == ("2.0\n", "")
        assert "resumed" not in server.log()


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (HEADER.pack(Kind.REPLY, 0, 7, 1, 0), "out of order"),
        (HEADER.pack(Kind.ACK, 0, 0, 99, 0), "acknowledged a frame that was not sent"),
    ],
)
def test_a_link_ends_when_its_server_breaks_the_protocol(frame, reason):
    (ours, theirs), (alarm, alarm_writer) = socket.socketpair(), os.pipe()
    with theirs, open(alarm, "rb") as until_it_ends:
        link = core.Link(ours.detach(), alarm_writer, 0)
        theirs.sendall(frame)
        assert until_it_ends.read() == b""
    with pytest.raises(rgpu.SessionLost, match=reason):
        link.drain(1)
