"""The paths that only a CUDA server takes: their values on a CPU, and against CUDA itself."""

import sys
from pathlib import Path

import pytest
import torch

import rig

HERE = Path(__file__).parent
NODES_ON_THE_CPU = {
    "attention_with_a_mask": "ScaledDotProductEfficientAttention",
    "attention_in_half_with_an_odd_width": "ScaledDotProductFlashAttentionBackward",
    "attention_in_bfloat16": "ScaledDotProductFlashAttentionBackward",
    "attention_held_to_the_math_path": "ToCopy",
    "batch_norm": "CudnnBatchNorm",
    "batch_norm_channels_last": "CudnnBatchNorm",
    "batch_norm_without_weights": "NativeBatchNorm",
    "lstm_with_projections": "CudnnRnn",
    "gru_packed": "CudnnRnn",
    "strides_that_meta_mispredicts": "LogSigmoid",
    "large_transfers": "Flip",
}


def both_results(folder, server, native_device):
    for device in ("rgpu", native_device):
        command = [sys.executable, HERE / "cuda_programs.py", device, folder / device]
        rig.output_of(rig.run(command, RGPU_OPSERVER=server.address))
    return torch.load(folder / "rgpu"), torch.load(folder / native_device)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    command = [sys.executable, HERE / "cuda_on_cpu_server.py", "serve"]
    with rig.serving(command=command, device="cpu") as server:
        return both_results(tmp_path_factory.mktemp("cpu"), server, "cpu")


@pytest.fixture(scope="module")
def on_cuda(server, tmp_path_factory):
    return both_results(tmp_path_factory.mktemp("cuda"), server, "cuda")


def assert_same_numbers(ours, native):
    tolerance = 1e-4 if ours[0].dtype == torch.float32 else 3e-2
    rig.assert_close(ours, native, rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_server
@pytest.mark.parametrize(("name", "node"), NODES_ON_THE_CPU.items())
def test_the_arguments_sent_to_cudas_kernels_give_the_right_values(on_cpu, name, node):
    ours, native = (results[name] for results in on_cpu)
    assert ours[0].startswith(node)
    assert_same_numbers(ours[1], native[1])


@pytest.mark.cuda_server
@pytest.mark.parametrize("name", NODES_ON_THE_CPU)
def test_cuda_runs_the_kernels_that_it_runs_natively(on_cuda, name):
    ours, native = (results[name] for results in on_cuda)
    assert ours[0] == native[0]
    assert_same_numbers(ours[1], native[1])


@pytest.mark.cuda_server
def test_cuda_follows_seeds_and_settings_and_reports_its_memory(server):
    source = """
        import sys, torch
        device = sys.argv[1]
        if device == "rgpu":
            import rgpu
        torch.manual_seed(0)
        x = torch.randn(512, 512, device=device)
        api = torch.get_device_module(device)
        print(api.get_device_name(), api.memory_allocated())
        for precision in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            print(torch.nn.functional.dropout(x @ x).double().sum().item())
    """
    with rig.reading_zeros():
        ours, native = (rig.output_of(rig.python(source, device)) for device in ("rgpu", "cuda"))
    assert ours == native
