import runpy
import sys

import pytest
import torch

import rig

SCRIPT = rig.ROOT / "examples/train_gpt.py"
TEXT = "Ünïcode, and a second line:\nthe quick brown fox jumps over the lazy dog.\n" * 3


def train(folder, device):
    command = [sys.executable, SCRIPT, "--device", device, "--steps", 12]
    printed = rig.output_of(rig.run(command, cwd=folder))
    return torch.load(folder / "gpt.pt", map_location="cpu")["losses"], printed


@pytest.mark.slow
@pytest.mark.values
def test_it_learns_as_on_the_servers_own_device(server, tmp_path):
    losses, printed = train(tmp_path, "rgpu")
    assert losses == pytest.approx(train(tmp_path, rig.NATIVE)[0], rel=1e-4)
    assert losses[-1] < losses[0] - 1
    assert len(printed.partition("A sample:")[2]) > 300


@pytest.mark.cuda_server
@pytest.mark.parametrize("device", ["rgpu", "cuda"])
def test_it_runs_to_its_end_on_cuda(tmp_path, device):
    local = [*rig.OUTBOARD, "run", "--local", "--device", "cuda"]
    launches = rig.panel().launches
    with rig.reading_zeros():
        done = rig.run([*local, SCRIPT, "--device", device, "--steps", 200], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.partition("A sample:")[2]) > 300
    assert len(torch.load(tmp_path / "gpt.pt", map_location="cpu")["losses"]) == 200
    assert rig.HAS_VALUES or rig.panel().launches - launches > 200 * 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert runpy.run_path(str(SCRIPT))["read_text"](tmp_path / "text") == TEXT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "words"),
    [(None, "No such file"), (b"short", "5 characters"), (TEXT.encode("latin-1"), "not UTF-8")],
)
def test_a_text_that_cannot_be_used_is_explained(tmp_path, data, words):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    done = rig.run([sys.executable, SCRIPT, "--text", tmp_path / "text"], cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr
