import copy
import pickle
import re
import types
import zipfile

import pytest
import torch

import late
import rig


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_checkpoint_comes_back_on_the_device_with_its_aliases(tmp_path, as_zip):
    weight = torch.arange(12.0).to("rgpu").view(3, 4)
    saved = {"weight": weight, "row": weight[1], "half": weight.bfloat16(), "none": weight[:0] * 1}
    torch.save(saved, tmp_path / "run.pt", _use_new_zipfile_serialization=as_zip)
    # torch 2.16 opens the older format only without weights_only.
    loaded = torch.load(tmp_path / "run.pt", weights_only=as_zip or torch.__version__ < "2.15.0a0")
    rig.assert_close(loaded, saved)
    assert all(tensor.is_rgpu for tensor in loaded.values())
    loaded["row"].zero_()
    assert rig.holds(loaded["weight"].sum(), 66 - 22)


def test_a_checkpoint_opens_without_outboard(tmp_path):
    x = torch.arange(3).to("rgpu")
    torch.save({"x": x, "device": x.device}, tmp_path / "run.pt")
    source = "import sys, torch; print(torch.load(sys.argv[1], map_location='cpu'))"
    printed = rig.output_of(rig.python(source, tmp_path / "run.pt"))
    assert printed == "{'x': tensor([0, 1, 2]), 'device': device(type='cuda', index=0)}"


def test_a_checkpoint_from_cuda_opens_on_the_device():
    loaded = torch.load(rig.ROOT / "tests/data/saved-on-cuda.pt", map_location="rgpu")
    assert loaded["weight"].is_rgpu and loaded["row"].tolist() == [4, 5, 6, 7]
    assert loaded["row"].data_ptr() == loaded["weight"][1].data_ptr()


def test_copies_and_pickles_keep_the_device():
    device = torch.device("rgpu:0")
    assert (
        copy.deepcopy(device) == copy.copy(device) == pickle.loads(pickle.dumps(device)) == device
    )
    restored = pickle.loads(pickle.dumps(torch.ones(2).to(device)))
    assert restored.device == device and restored.tolist() == [1, 1]


def no_outboard(source, *arguments):
    check = "import sys, torch; assert not hasattr(torch, 'rgpu')\n"
    return rig.output_of(rig.python(check + source, *arguments))


class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2,), 2.0))
        self.word = "rgpu"

    def forward(self, x):
        return x * self.weight + torch.ones(2, device=x.device)


def names_in(path):
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("debug_pkl")]
        return {name for n in members for name in re.findall(rb"(rgpu|cuda)\b", archive.read(n))}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["jit", "buffer", "lite"])
def test_a_script_opens_without_outboard_and_keeps_its_own_words(tmp_path, way):
    script, path = torch.jit.script(Shifted().to("rgpu")), tmp_path / "model.pt"
    if way == "buffer":
        with open(path, "wb") as file:
            torch.jit.save(script, file, {"note": "rgpu:0"})
    else:
        save = script.save if way == "jit" else script._save_for_lite_interpreter
        save(str(path), _extra_files={"note": "rgpu:0"})
    source = """notes = {"note": ""}
model = torch.jit.load(sys.argv[1], "cpu", notes)
print(model(torch.ones(2)).tolist(), model.word, notes["note"].decode())"""
    assert no_outboard(source, path) == "[3.0, 3.0] rgpu rgpu:0"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["trace", "function", "export"])
def test_a_recorded_program_is_saved_as_cudas_and_comes_back(tmp_path, monkeypatch, way):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # As on a laptop.
    model, x, path = Shifted().to("rgpu"), torch.ones(2, device="rgpu"), tmp_path / "model.pt2"
    if way == "export":
        torch.export.save(torch.export.export(model, (x,)), path)
        loaded = torch.export.load(path).module()
    else:
        del model.word
        model.requires_grad_(False)
        program = model if way == "trace" else lambda x: model(x)
        torch.jit.save(torch.jit.trace(program, x, check_trace=rig.HAS_VALUES), path)
        loaded = torch.jit.load(path)
    assert names_in(path) == {b"cuda"}
    assert loaded(x).is_rgpu and rig.holds(loaded(x), [3, 3])


def test_a_generator_can_be_copied_and_saved(tmp_path):
    first = torch.Generator("rgpu").manual_seed(1)
    torch.rand(4, device="rgpu", generator=first)
    copies = copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    assert all(torch.equal(other.get_state(), first.get_state()) for other in copies)
    expected = torch.rand(4, device="rgpu", generator=first)
    rig.assert_close([torch.rand(4, device="rgpu", generator=g) for g in copies], [expected] * 3)


SAVERS = {
    "zip": torch.save,
    "older": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "script": lambda model, path: torch.jit.save(torch.jit.script(model), path),
    "export": lambda model, path: torch.export.save(
        torch.export.export(model, (torch.ones(2, device="rgpu"),)), path
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAVERS)
def test_a_save_that_fails_leaves_the_file_and_one_that_works_keeps_its_links(tmp_path, name):
    model, (path, link, twin) = Shifted().to("rgpu"), (tmp_path / f"{n}.pt2" for n in "abc")
    path.write_bytes(b"the last good one")
    path.chmod(0o640)
    link.symlink_to(path)
    twin.hardlink_to(path)
    model.register_buffer("failed", late.fail(torch.ones(2, device="rgpu")))
    with pytest.raises(RuntimeError, match="late::fail"):
        SAVERS[name](model, link)
    assert path.read_bytes() == b"the last good one"
    del model.failed
    SAVERS[name](model, link)
    assert link.is_symlink() and twin.stat().st_size > 500 and path.stat().st_mode & 0o777 == 0o640
    assert len(list(tmp_path.iterdir())) == 3


def test_a_device_is_saved_as_cudas_by_any_pickler(tmp_path):
    slow = types.SimpleNamespace(__name__="pure", Pickler=pickle._Pickler)  # As dill's is.
    torch.save({"device": torch.device("rgpu", 1)}, tmp_path / "run.pt", pickle_module=slow)
    assert torch.load(tmp_path / "run.pt") == {"device": torch.device("cuda", 1)}
