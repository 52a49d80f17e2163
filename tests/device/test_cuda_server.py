"""What only a CUDA server does, against PyTorch on that device itself."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import rgpu
import rig
from outboard import settings
from outboard.diagnose.watch.width import Width

PROGRAM = Path(__file__).with_name("cuda_choices.py")
pytestmark = pytest.mark.cuda_server


@pytest.fixture(scope="module")
def choices(server, tmp_path_factory):
    folder, alias = (
        tmp_path_factory.mktemp("choices"),
        [*rig.OUTBOARD, "run", "--server", server.address],
    )
    for name, start in (("ours", alias), ("native", [sys.executable])):
        rig.output_of(rig.run([*start, PROGRAM, folder / name], PYTHONPATH=rig.ROOT / "tests"))
    return [json.loads((folder / name).read_text()) for name in ("ours", "native")]


@pytest.mark.parametrize("name", re.findall(r"@case\ndef (\w+)", PROGRAM.read_text()))
def test_the_same_is_chosen_as_natively(choices, name):
    ours, native = (each[name] for each in choices)
    assert not isinstance(native, str), native
    assert ours == native


def test_a_recurrent_layer_prints_nothing_and_another_warning_is_printed_once():
    source = """if True:
        import torch
        lstm, x = torch.nn.LSTM(4, 4).cuda(), torch.ones(3, 2, 4).cuda()
        for n in range(1, 11):
            lstm(x[:, :1].repeat(n, 1, 1))[0].sum().backward()
            torch.masked_select(x[0, 0], x[0, 0] > 2, out=torch.ones(99).cuda())
        torch.cuda.synchronize()
    """
    with rig.reading_zeros():
        done = rig.run(
            [
                *rig.OUTBOARD,
                "run",
                "--local",
                "--device",
                "cuda",
                "--",
                sys.executable,
                "-c",
                source,
            ]
        )
    assert done.returncode == 0 and "RNN" not in done.stderr, done.stderr
    assert done.stderr.count("was resized") == 1


@pytest.mark.parametrize("alias", [[], ["--no-cuda-alias"]])
def test_pinned_memory_leaves_this_machines_own_gpu_alone(server, alias):
    source = """if True:
        import os, torch, rgpu
        def make():
            x = torch.ones(2).to("rgpu").to("cpu", non_blocking=True)
            storage = torch.ones(2).untyped_storage().pin_memory()
            made = [x, torch.empty(2, pin_memory=True), torch.rand(2, pin_memory=True), storage]
            is_pinned = all(each.is_pinned() for each in made)
            print(is_pinned, torch._C._cuda_hasPrimaryContext(0), flush=True)
        make()
        if os.fork() == 0:
            make()
            rgpu.reset()
            os._exit(0)
        os.wait()
    """
    done = rig.run(
        [
            *rig.OUTBOARD,
            "run",
            "--server",
            server.address,
            *alias,
            "--",
            sys.executable,
            "-c",
            source,
        ]
    )
    assert rig.output_of(done).splitlines() == ["True False"] * 2, done.stderr


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_allocators_settings_reach_the_server(server, connect, variable):
    connect(server.address, **{variable: "roundup_power2_divisions:2"})
    before, block = (
        torch.rgpu.memory_allocated(),
        torch.empty(5000, dtype=torch.uint8, device="rgpu"),
    )
    assert torch.rgpu.memory_allocated() - before == 6144 > block.nbytes + 512


def test_settings_that_the_allocator_refuses_are_named_and_the_program_goes_on(
    server, connect, capfd
):
    connect(server.address, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "does not follow PYTORCH_CUDA_ALLOC_CONF" in capfd.readouterr().err
    assert torch.ones(1).to("rgpu").item() == 1


def trip_an_assert():
    if rig.DEVICE == "stand-in":
        rig.panel().must_assert = 1
    nn.functional.cross_entropy(torch.ones(1, 3).to("rgpu"), torch.tensor([7]).to("rgpu"))


@pytest.mark.parametrize(
    "meet",
    [
        lambda x: x.cpu(),
        lambda x: torch.rgpu.synchronize(),
        lambda x: x.neg().cpu(),
        lambda x: x.copy_(torch.ones(x.shape)).cpu(),
        lambda x: x[:2].copy_(torch.ones(2)).cpu(),
        lambda x: torch.rgpu.mem_get_info(),
    ],
)
def test_a_device_side_assert_ends_the_session_with_its_text_whatever_meets_it(own_server, meet):
    x = torch.zeros(1 << 20).to("rgpu")
    with pytest.raises(rgpu.SessionLost, match=r"the device failed.*Assertion .* failed") as caught:
        trip_an_assert()
        meet(x)
    assert isinstance(caught.value, torch.AcceleratorError)
    rgpu.reset()
    assert torch.ones(1).to("rgpu").item() == 1
    assert own_server.log().count("printed") == 1 and "Traceback" not in own_server.log()


@pytest.mark.two_devices
def test_watch_learns_how_many_gpus_a_native_program_has_used(tmp_path):
    source = "import torch; [torch.ones(1, device=f'cuda:{n}') for n in range(2)]; exit(1)"
    rig.python(source, **{settings.WATCH_FOLDER.name: str(tmp_path)}, **settings.startup_path())
    assert Width(tmp_path).finish(b"") == 2
