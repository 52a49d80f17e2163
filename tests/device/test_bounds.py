"""Neither side's memory grows without bound."""

import threading

import psutil
import pytest
import torch

import rgpu
import rig

SOAK = """
    import os, torch, rgpu
    data = torch.ones(30_000, device="rgpu")
    w = torch.ones(1, device="rgpu", requires_grad=True)

    def steps(numbers):
        for number in numbers:
            size = 1 + number if os.environ["SHAPES"] == "new" else 16
            loss = (data[number % 99 :][:size] * w * torch.rand(1).to("rgpu")).sum()
            loss.backward()
            w.detach().sub_(w.grad, alpha=1e-9)
            w.grad = None
        print(loss.item()); input()

    steps(range(4000))  # Until the plans and the history of commands are at their limits.
    steps(range(4000, 24_000))
"""


@pytest.mark.parametrize("shapes", ["same", "new"])
@pytest.mark.slow
def test_20000_steps_grow_neither_side(shapes):
    with (
        rig.serving() as server,
        rig.running(SOAK, RGPU_OPSERVER=server.address, SHAPES=shapes) as client,
    ):
        sides = (client, *server.sessions())
        before = list(map(rig.megabytes, sides))
        client.stdin.write("\n")
        client.stdin.flush()
        assert client.stdout.readline()
        grown = [rig.megabytes(side) - size for side, size in zip(sides, before, strict=True)]
    assert max(grown) <= 8, grown


@pytest.mark.slow
def test_the_client_keeps_nothing_of_a_model_that_it_has_moved():
    source = """
        import torch, rgpu
        from torch.nn import Linear, Sequential
        for layers in (1, 100):
            model = Sequential(*(Linear(512, 512) for _ in range(layers))).to("rgpu")
            print(model(torch.ones(512, device="rgpu")).sum().item()); input()
    """
    with rig.running(source) as client:
        before = rig.megabytes(client)
        client.stdin.write("\n")
        client.stdin.flush()
        assert client.stdout.readline()
        rig.wait_until(lambda: rig.megabytes(client) - before < 8)


def test_a_client_that_outruns_a_stalled_server_waits_for_it(own_server):
    block = torch.empty(2 << 20)
    total = torch.zeros(block.shape, device="rgpu")
    [session] = own_server.sessions()
    before, stalls = rig.megabytes(psutil.Process()), rgpu.stats()["stalls"]
    session.suspend()
    pusher = threading.Thread(
        target=lambda: [total.add_(block.fill_(n).to("rgpu")) for n in range(100)]
    )
    pusher.start()
    try:
        rig.wait_until(lambda: rgpu.stats()["stalls"] > stalls)
        pusher.join(1)
        assert pusher.is_alive() and rig.megabytes(psutil.Process()) - before < 100
    finally:
        session.resume()
    pusher.join()
    assert rig.holds(torch.stack(total.aminmax()), [sum(range(100))] * 2)


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.cpu_server
def test_unread_work_runs_and_del_frees_with_no_further_call(own_server, count):
    [session] = own_server.sessions()
    before = rig.megabytes(session)
    blocks = [torch.ones((75 << 20) // count, device="rgpu") for _ in range(count)]
    last = torch.ones(20_000, device="rgpu")  # Above the others on the server's heap.
    rig.wait_until(lambda: rig.megabytes(session) - before > 280)
    del blocks
    rig.wait_until(lambda: rig.megabytes(session) - before < 60)
    assert last[0].item() == 1


@pytest.mark.slow
@pytest.mark.values
def test_1200_megabytes_go_there_and_back():
    data = torch.arange(300 << 20, dtype=torch.int32)
    assert torch.equal(data.to("rgpu").add_(1).cpu().sub_(1), data)


@pytest.mark.slow
def test_plans_for_ever_longer_lists_do_not_fill_the_server(own_server):
    outputs = [torch.ones(4, 3, device="rgpu")]
    torch.cat(outputs).cpu()
    [session] = own_server.sessions()
    before = rig.megabytes(session)
    for _ in range(2000):
        outputs.append(torch.ones(4, 3, device="rgpu"))
        torch.cat(outputs)
    torch.rgpu.synchronize()
    assert rig.megabytes(session) - before < 100
