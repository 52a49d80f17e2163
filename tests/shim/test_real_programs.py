"""Other people's programs under the shim: stock PyTorch, and llama.cpp from conda-forge.

On the stand-in GPU, the server's driver must see the launches that the runtime sees with no shim.
On a real one, the results must be the same.
"""

import json
import os
import sys
from pathlib import Path

import pytest

import cuda_kit
import rig
import stand_in
from cuda_kit import under_shim

pytestmark = [pytest.mark.cuda_server, pytest.mark.slow]

PROGRAMS = cuda_kit.SOURCES / "programs"
TRAIN = [sys.executable, PROGRAMS / "train.py"]
LLAMA = Path(os.environ.get("TEST_LLAMA", rig.ROOT / ".llama"), "bin/llama-completion")
OTHER_PYTORCH = """
import ctypes, torch
from torch import nn
x, side = torch.ones(8, 8).cuda(), torch.cuda.Stream()
torch.backends.cudnn.enabled = True
with torch.backends.cudnn.flags(enabled=True):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)).cuda()
    net(x[None, None]).sum().backward()
with torch.cuda.stream(side):
    x @ x
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    copy = x.clone()
x.copy_(torch.full((8, 8), 3.0))
graph.replay()
assert copy.to(torch.cuda.device_count() - 1).cpu().sum() == 3 * 64
sparse = torch.eye(8).to_sparse_csr().cuda()
for lacking in (torch.fft.fft, torch.linalg.cholesky, sparse.matmul):
    try:
        lacking(x)
    except RuntimeError:
        print("refused")
"""


def natively(command, record, **variables):
    found = {"LD_LIBRARY_PATH": stand_in.folder()} if rig.DEVICE == "stand-in" else {}
    return rig.output_of(rig.run(command, STAND_IN_RECORD=record, **found | variables))


def serving(record, **variables):
    folder = stand_in.folder() if rig.DEVICE == "stand-in" else None
    return cuda_kit.serving(folder, STAND_IN_RECORD=record, **variables)


def remotely(server, command, **variables):
    """Neither the stand-in nor its settings are there for the program."""
    absent = dict.fromkeys(stand_in.variables()) if rig.DEVICE == "stand-in" else {}
    done = rig.run(under_shim(server, *command), OUTBOARD_STATS=1, **absent | variables)
    rig.output_of(done)
    return done


def calls_in(record):
    return [line.split() for line in record.read_text().splitlines()]


def kernels_in(record):
    return [call[1:] for call in calls_in(record) if not call[1].startswith(("cublas", "descr"))]


def what_is_surely_set(call):
    """A structure may hold bytes that were never set. Numbers and the GPU's addresses cannot."""
    if call[1].startswith(("cublas", "descr")):
        return call
    arguments = [each for each in call[5:] if len(each) == 8 or each[10:] == "200000"]
    return call[:5] + arguments


def test_pytorch_trains_a_transformer_with_no_wait_in_a_step(tmp_path):
    native, served, tapped = (tmp_path / name for name in ("native", "served", "tapped"))
    expected = json.loads(natively([*TRAIN, "--no-cudnn"], native))
    tap = {}
    if rig.DEVICE == "stand-in":
        tap = {"LD_PRELOAD": tmp_path / "tap.so", "STAND_IN_RECORD": tapped}
        source, includes = cuda_kit.SOURCES / "fake/tap.cpp", (f"-I{i}" for i in stand_in.INCLUDES)
        cuda_kit.compile_with(
            "c++", "-std=c++20", "-shared", "-fPIC", *includes, source, "-o", tap["LD_PRELOAD"]
        )
    with serving(served) as server:
        done = remotely(server, TRAIN, **tap)
    found = json.loads(done.stdout)
    assert found["waits"][0] and not any(found["waits"][6:]) and "implemented" not in done.stderr
    if rig.HAS_VALUES:
        assert found["losses"] == pytest.approx(expected["losses"], rel=0.02)
        assert found["losses"][-1] < found["losses"][0]
        return
    ours, theirs = (list(map(what_is_surely_set, calls_in(each))) for each in (served, native))
    assert (
        len(ours) == len(theirs) > 2000
        and [a for a, b in zip(ours, theirs, strict=True) if a != b] == []
    )
    is_whole = kernels_in(served) == kernels_in(tapped)  # Megabytes, which pytest should not print.
    assert is_whole


def test_pytorch_goes_without_cudnn_replays_graphs_and_is_refused_the_rest_by_name(tmp_path):
    with serving(tmp_path / "served") as server:
        done = remotely(server, [sys.executable, "-c", OTHER_PYTORCH])
    named = [line.split()[1] for line in done.stderr.splitlines() if "not implemented" in line]
    assert named == ["cufftCreate", "cusolverDnCreate", "cusparseCreate"]
    assert done.stdout.count("refused") == 3


@pytest.mark.two_devices
def test_pytorch_follows_a_mask_that_its_script_sets(tmp_path):
    program = (
        "import os, torch; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; "
        "print(torch.ones(2).cuda().cpu().tolist(), torch.cuda.device_count())"
    )
    with serving(tmp_path / "served") as server:
        assert remotely(server, [sys.executable, "-c", program]).stdout == "[1.0, 1.0] 1\n"


@pytest.fixture(scope="module")
def completion(tmp_path_factory):
    if not LLAMA.exists():
        pytest.skip("needs llama.cpp, which `make .llama/.installed` gets with micromamba")
    model = tmp_path_factory.mktemp("llama") / "tiny.gguf"
    rig.output_of(rig.run([sys.executable, PROGRAMS / "tiny_llama.py", model]))
    options = ["--temp", 0, "--ignore-eos", "-no-cnv", "-ngl", 99]
    return lambda tokens: [
        LLAMA,
        "-m",
        model,
        "-p",
        "Once upon a time, far away",
        *options,
        "-n",
        tokens,
    ]


@pytest.mark.parametrize("gpus", ["0", pytest.param("0,1", marks=pytest.mark.two_devices)])
def test_llama_cpp_waits_once_for_a_token(completion, gpus, tmp_path):
    native, served = tmp_path / "native", tmp_path / "served"
    expected = natively(completion(20), native, CUDA_VISIBLE_DEVICES=gpus)
    with serving(served, CUDA_VISIBLE_DEVICES=gpus) as server:
        done = remotely(server, completion(20))
        calls = None if rig.HAS_VALUES else calls_in(served)
        short, long = (cuda_kit.stats_of(remotely(server, completion(n)))[0] for n in (20, 60))
    assert done.stdout.strip() == expected and "implemented" not in done.stderr
    assert long - short == 40
    if calls is not None:
        assert calls == calls_in(native)
        assert {call[0] for call in calls if call[1] == "graph"} == set(gpus.split(","))
