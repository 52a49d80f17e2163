import os
import pty
import statistics
import subprocess
import sys

import pytest
import torch
from torch import nn

import rgpu
import rig
from outboard.device.core import Options
from outboard.device.session.bottleneck import name_bottleneck
from proxy import Proxy

QUIET = {
    **dict.fromkeys(("upload_bytes", "cached_bytes", "upload_seconds", "compile_seconds"), 0),
    **dict.fromkeys(("download_bytes", "download_seconds", "stall_seconds"), 0),
    "session_seconds": 50,
    "library_lines": {},
    "messages": 10_000,
    "waits": 12,
    "wait_seconds": 9,
    "round_trip_seconds": 0.05,
    "server_seconds": 10,
    "waits_by_line": {"train.py:7": 12},
}


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({}, "Nothing stands out"),
        ({"waits": 500, "wait_seconds": 30}, "Repeated host reads cost 25 s, most at train.py:7"),
        ({"waits": 500, "round_trip_seconds": 1e-4}, "Nothing stands out"),
        ({"upload_bytes": 1e9, "upload_seconds": 80}, "Large uploads"),
        ({"upload_bytes": 1e9, "cached_bytes": 1e9, "upload_seconds": 3}, "Nothing stands out"),
        ({"download_bytes": 2e9, "download_seconds": 40}, "Large downloads"),
        ({"messages": 1_000_000}, "Small batches"),
        ({"compile_seconds": 8}, "Compilation"),
        ({"compile_seconds": 8, "server_seconds": 900}, "Nothing stands out"),
    ],
)
def test_the_verdict_names_the_largest_cost(change, start):
    assert name_bottleneck(QUIET | change, None).startswith(start)


def test_the_verdict_gives_the_links_share_and_a_flag_that_is_not_yet_on():
    figures = QUIET | {"waits": 500, "wait_seconds": 30}
    plain, lazy = (name_bottleneck(figures, Options(False, True, on, None)) for on in (False, True))
    assert "--lazy-reads" in plain and "--lazy-reads" not in lazy
    assert "The link took 50% of the run. `outboard run --on-host`" in plain


def test_waits_are_counted_by_line_and_reading_the_figures_sends_nothing():
    x = torch.ones(100, device="rgpu")
    x.sum()
    with rig.counting() as added:
        line = sys._getframe().f_lineno + 2
        for _ in range(3):
            x.sum().item()
        torch.ones(5).to("rgpu")
        rgpu.stats()
    assert added["waits_by_line"] == {f"{__file__}:{line}": 3}
    assert (added["messages"], added["upload_bytes"]) == (8, 20) and added["wait_seconds"] > 0


@pytest.mark.slow
def test_run_reports_on_a_program_that_reads_over_a_slow_link(server, tmp_path):
    script = tmp_path / "reads.py"
    script.write_text(
        "import statistics, torch\nx = torch.ones(1).cuda()\nfor _ in range(20):\n"
        "    statistics.median([x * 2, x * 3])\nx.repeat(500_000).cpu()\n"
    )
    with Proxy(server.port) as proxy:
        proxy.delay_seconds = 0.01
        done = rig.run([*rig.OUTBOARD, "run", "--stats", "--server", proxy.address, script])
    assert f"in 20 at {script}:4, through {statistics.__file__}:" in done.stderr
    assert "Repeated host reads" in done.stderr and "Downloads   2.0 MB" in done.stderr
    assert float(done.stderr.partition("Round trip")[2].split()[0]) >= 20


@pytest.mark.slow
def test_a_run_that_the_link_bounds_says_so_once_and_a_nearby_one_does_not(server):
    source = """
        import time, torch, rgpu
        from outboard.device.session import slow_link
        slow_link.LOOK_SECONDS = 0.4
        x, end = torch.ones(1, device="rgpu"), time.monotonic() + 3
        while time.monotonic() < end:
            x.add_(1).item()
    """
    with Proxy(server.port) as proxy:
        proxy.delay_seconds = 0.015
        far = rig.python(source, RGPU_OPSERVER=proxy.address)
    assert far.stderr.count("The link takes") == 1 and "--lazy-reads" in far.stderr
    assert "--on-host" in far.stderr
    assert "The link takes" not in rig.python(source).stderr


@pytest.mark.slow
def test_a_long_upload_shows_a_bar_with_the_whole_models_size_on_a_terminal(server):
    source = """if True:
        import torch, rgpu
        torch.nn.Sequential(*(torch.nn.Linear(1000, 2500, False) for _ in range(8))).to("rgpu")
        torch.rgpu.synchronize()
    """
    screen, terminal = pty.openpty()
    with Proxy(server.port) as proxy, open(screen, "rb", 0) as shown:
        proxy.after("up", 1 << 20, lambda: seen(b"/80.0 MB"))
        environment = rig.environment(RGPU_OPSERVER=proxy.address, TERM="xterm", NO_COLOR=None)
        text = bytearray()

        def seen(words):  # The link stands still until then.
            while words not in text:
                text.extend(shown.read(4096))

        program = subprocess.Popen([sys.executable, "-c", source], env=environment, stderr=terminal)
        os.close(terminal)
        assert program.wait(rig.PATIENCE) == 0 and b"Uploading" in text and b"/80.0 MB" in text


@pytest.mark.parametrize("zero_first", [False, True])
def test_a_steady_step_takes_few_bytes_and_only_its_reads_wait(zero_first):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 6).to(
        "rgpu"
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for _ in range(20):
            if zero_first:
                optimizer.zero_grad()
            loss = model(torch.randn(2, 4, 16).to("rgpu")).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()

    train()
    with rig.counting() as added:
        train()
    assert added["waits"] == 1
    assert (added["bytes_out"] - added["upload_bytes"]) / added["messages"] <= 16
