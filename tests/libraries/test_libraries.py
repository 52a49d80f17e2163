"""Real libraries and pretrained weights, under `outboard run`, against the same on the CPU."""

import re
from pathlib import Path

import pytest
import torch

import rig
import sshd

QUICK_STARTS = Path(__file__).with_name("quick_starts.py")
PROGRAMS = re.findall(r"@program\ndef (\w+)", QUICK_STARTS.read_text())
EXAMPLES = rig.ROOT / "examples"


@pytest.fixture(scope="module")
def server(private_settings):
    with rig.serving("--allow-kernels", *(("--devices", "2") * (rig.DEVICE == "cpu"))) as server:
        yield server


def run(server, folder, device, *command):
    folder.mkdir(exist_ok=True)
    flags = ["--no-cuda-alias"] if device == "cpu" else []
    prefix = [*rig.OUTBOARD, "run", "--server", server.address, *flags]
    return rig.output_of(rig.run([*prefix, *command, device], cwd=folder))


@pytest.fixture(scope="module")
def results(server, tmp_path_factory):
    folders = {device: tmp_path_factory.mktemp(device) for device in ("cuda", "cpu")}
    for device, folder in folders.items():
        run(server, folder, device, QUICK_STARTS)
    return [torch.load(folder / "results.pt") for folder in folders.values()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_quick_start_gives_what_it_gives_on_the_cpu(results, name):
    ours, native = (each[name] for each in results)
    for outcome in (native, ours):
        assert not isinstance(outcome, str), outcome
    for mine, theirs in zip(ours, native, strict=True):
        tolerance = 2e-2 if theirs.dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(mine, theirs, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def pretrained():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=[
                "*.safetensors",
                "*.txt",
                "config.json",
                "vocab.json",
                "tokenizer*.json",
            ],
        )
    except Exception as error:
        rig.lacking(f"distilgpt2 from Hugging Face: {error}")


def test_the_generation_example_writes_the_cpus_text(server, tmp_path, pretrained):
    command = [EXAMPLES / "generate_text.py", "--model", pretrained, "--tokens", "12", "--device"]
    ours, native = (run(server, tmp_path, d, *command).splitlines() for d in ("cuda", "cpu"))
    assert ours[:-1] == native[:-1] and len(ours[0].split()) > 12
    assert ours[-1].endswith("on cuda:0")


def test_the_lora_example_learns_and_saves_its_adapter(server, tmp_path, pretrained):
    command = [EXAMPLES / "finetune_lora.py", "--model", pretrained, "--steps", "4", "--device"]
    printed = run(server, tmp_path, "cuda", *command)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before and (tmp_path / "lora-adapter/adapter_model.safetensors").exists()


ONNX = """
import sys, onnx, torch
from onnx.reference import ReferenceEvaluator
from torch import nn

layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3), nn.Softmax(1)
model, (example, other) = nn.Sequential(*layers).eval(), torch.randn(2, 2, 1, 4, 4)
expected = model(other).detach()
torch.onnx.export(model.cuda(), (example.cuda(),), "m.onnx", input_names=["x"], dynamo={dynamo})
[found] = ReferenceEvaluator(onnx.load("m.onnx")).run(None, {{"x": other.numpy()}})
torch.testing.assert_close(torch.from_numpy(found), expected)
"""


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_file_computes_what_the_model_does(server, tmp_path, dynamo):
    (tmp_path / "export.py").write_text(ONNX.format(dynamo=dynamo))
    run(server, tmp_path, "cuda", "export.py")


ACCELERATE = """
import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(2, 1)
rows = torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2), 2)
model, optimizer, rows = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1), rows)
for batch in rows:
    accelerator.backward(model(batch).mean())
found = accelerator.gather(accelerator.unwrap_model(model).weight.grad)
accelerator.print(accelerator.distributed_type.value, found.device, found.tolist())
accelerator.end_training()
"""


@pytest.mark.two_devices
def test_accelerate_launches_two_ranks(server, tmp_path):
    (tmp_path / "train.py").write_text(ACCELERATE)
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", "--same_network"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={sshd.free_port()}", "train.py"]
    command = [*rig.OUTBOARD, "run", "--server", server.address, "--gpus=2", "--", *launch]
    printed = rig.output_of(rig.run(command, cwd=tmp_path))
    assert printed == "MULTI_GPU cuda:0 [[14.0, 16.0], [14.0, 16.0]]"
