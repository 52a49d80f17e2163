"""The table of patches fits this torch, and is all that outboard changes."""

import pytest
import torch

import rig
from outboard.errors import Unsupported
from outboard.pytorch import patching
from outboard.pytorch.patching import Found

CHANGED = """
import importlib, inspect, sys, threading, torch
from outboard.pytorch import patching
for target in patching.TARGETS:
    importlib.import_module(target.partition(":")[0])
import torch.distributed.fsdp  # Importing this, or Dynamo, lets PyTorch patch itself.

modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "torch"]
modules.append(threading)
classes = [value for m in modules for value in vars(m).values() if inspect.isclass(value)]
before = {id(owner): (owner, dict(vars(owner))) for owner in (*modules, *classes)}
importlib.import_module("outboard.device.alias").install(1)

listed = {(id(owner), name) for owner, name in map(patching._locate, patching.TARGETS)}
for owner, members in before.values():
    for name, old in members.items():
        is_code = callable(old) or isinstance(old, property | staticmethod | classmethod)
        if is_code and vars(owner).get(name) is not old and (id(owner), name) not in listed:
            # PyTorch itself puts the device's name into these two enums.
            if owner.__name__ not in (*patching.ANSWERED_MODULES, "DeviceType", "ProfilerActivity"):
                print(owner.__name__, name)
print("compared", len(before) > 1000)
"""


def test_each_target_is_in_this_torch():
    here = {Found.ALWAYS, *([Found.IN_CUDA_BUILDS] * torch.backends.cuda.is_built())}
    expected = [target for target, found in patching.TARGETS.items() if found in here]
    # The device adds torch.rgpu itself.
    assert [each for each in expected if not (":rgpu." in each or patching.exists(each))] == []


def test_the_device_and_the_alias_change_nothing_else():
    assert rig.output_of(rig.python(CHANGED)) == "compared True"


@pytest.mark.parametrize("target", ["torch:renamed", "torch.gone:name", "torch:Gone.name"])
def test_a_target_that_torch_has_lost_is_not_patched_in_silence(monkeypatch, target):
    with pytest.raises(LookupError, match="has no row"):
        patching.put(target, None)
    monkeypatch.setitem(patching.TARGETS, target, Found.ALWAYS)
    with pytest.raises(Unsupported, match="which outboard needs"):
        patching.put(target, None)
