"""Tracers, modes, subclasses and the profiler see what they see on CUDA, and nothing of ours."""

import json
import sys

import pytest
import torch
from torch import nn

import operator_database as database
import rig
from watched import MODELS

# PyTorch's own composite code takes another path off CUDA, with the same result.
BY_DEVICE_TYPE = {"renorm", "nn.functional.ctc_loss"}
# A number that is assigned by index stays on the host only for CUDA, which also views its RNNs'
# flat weights.
PREPARATIONS = ("lift_fresh", "scalar_tensor", "clone", "empty", "set_")
PREPARED_OTHERWISE = ("mask", "lstm", "gru")


@pytest.mark.slow
@pytest.mark.cuda_server
def test_each_tool_sees_what_it_sees_on_cuda(server):
    command = [sys.executable, rig.ROOT / "tests/watched.py"]
    command += set(database.chosen()) - BY_DEVICE_TYPE
    native, ours = (
        json.loads(rig.output_of(rig.run([*how, *command])))
        for how in ([], [*rig.OUTBOARD, "run", "--server", server.address, "--"])
    )
    works = {name: seen for name, seen in native.items() if isinstance(seen, list)}
    assert sum(" by " in name for name in works) > 7 * len(MODELS)

    def essence(name, seen):
        skipped = PREPARATIONS if name.split()[0] in PREPARED_OTHERWISE else ()
        return [call for call in seen if not any(word in call for word in skipped)]

    assert {n: essence(n, ours[n]) for n in works} == {n: essence(n, works[n]) for n in works}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(set(MODELS) - {"dropout", "move"}))
def test_a_trace_follows_its_input(name):
    make, sizes, dtype = MODELS[name]
    model = make().to("rgpu", dtype).eval().requires_grad_(False)
    example, other = (torch.randn(sizes).to("rgpu", dtype) for _ in range(2))
    traced = torch.jit.trace(model, example, check_trace=False)
    assert list(traced.graph.inputs())[-1].uses()
    rig.assert_close(traced(other), model(other))


def test_the_profiler_counts_each_call_once_and_sees_the_devices_memory():
    x = torch.ones(61, 67, device="rgpu")
    with torch.profiler.profile(profile_memory=True, with_flops=True) as recorded:
        y = nn.functional.silu(x @ x.t())
        y[0, 0].item(), y.t().cpu()
    rows = {row.key: row for row in recorded.key_averages()}
    counts = {name: rows[f"aten::{name}"].count for name in ("mm", "silu", "_local_scalar_dense")}
    assert counts == dict.fromkeys(counts, 1) and rows["aten::copy_"].count == 1
    assert rows["aten::mm"].flops == 2 * 61 * 67 * 61
    assert rows["aten::mm"].self_device_memory_usage == y.nbytes
