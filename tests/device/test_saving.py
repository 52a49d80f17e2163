import copy
import pickle

import pytest
import torch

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
