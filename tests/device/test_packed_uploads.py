"""Uploads are packed when the link is slow, and arrive with every bit."""

import pytest
import torch

import rig
from proxy import Proxy


def pictures(count):
    pixels = torch.randint(-3, 4, (count, 3, 100, 100)).cumsum(-1) % 256
    return (pixels / 255 - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / 0.225


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


@pytest.mark.values
def test_packed_uploads_arrive_whole_also_across_a_cut(server, connect):
    shrinking = [
        *(pictures(30), pictures(30).to(memory_format=torch.channels_last), pictures(9).half()),
        *(torch.randint(50_000, (64, 2500)), torch.rand(700, 700) > 0.99),
        *(torch.zeros(40_001, dtype=torch.complex128), torch.randn(300_000).bfloat16()),
    ]
    noise = torch.randint(256, (1_200_000,), dtype=torch.uint8).view(torch.float32)
    with Proxy(server.port) as proxy:
        connect(proxy.address, RGPU_COMPRESS=1, RGPU_KEEP_VALUES=0)
        for host in (*shrinking, noise):
            proxy.after("up", 100, proxy.cut)
            with rig.counting() as added:
                assert torch.equal(as_bytes(host.to("rgpu").cpu()), as_bytes(host))
            assert (added["spared_bytes"] > 0) == (host is not noise)
        assert proxy.traps_sprung == len(shrinking) + 1


@pytest.mark.parametrize(("setting", "is_packed"), [("", True), ("0", False)])
def test_a_slow_link_turns_packing_on_unless_it_is_forbidden(server, connect, setting, is_packed):
    with Proxy(server.port) as proxy:
        proxy.bytes_per_second = 4e6
        connect(proxy.address, RGPU_COMPRESS=setting)
        for _ in range(2):
            with rig.counting() as added:
                pictures(16).to("rgpu")
                torch.rgpu.synchronize()
        assert (added["bytes_out"] < added["upload_bytes"] / 6) == is_packed


def test_nothing_is_packed_before_the_link_has_proved_slow(server, connect):
    connect(server.address)
    with rig.counting() as added:
        pictures(8).to("rgpu")
    assert added["spared_bytes"] == 0
