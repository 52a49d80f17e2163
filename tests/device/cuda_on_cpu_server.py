"""A CPU server that says it is a CUDA one, and has cuDNN's and the attention kernels.

They are CPU arithmetic behind CUDA's schemas, with CUDA's conditions and odd outputs. The stand-in
GPU computes nothing, so with no GPU only this shows that the client's arguments give right values.
"""

import msgspec
import torch

from outboard.cli.main import main
from outboard.server.commands import kernel_choice
from outboard.server.listener import probe

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


def kernel(function):
    library.impl(function.__name__, function, "CPU")


@kernel
def _scaled_dot_product_flash_attention(q, k, v, dropout=0.0, causal=False, _=False, *, scale=None):
    assert q.size(-1) % 8 == 0
    output, logsumexp = cpu_attention(q, k, v, dropout, causal, scale=scale)
    state = torch.zeros(2, dtype=torch.uint64)
    return output, logsumexp, None, None, q.size(2), k.size(2), state, state[0], q.new_empty(0)


@kernel
def _scaled_dot_product_flash_attention_backward(*arguments, scale=None):
    return cpu_attention_backward(*arguments[:6], *arguments[10:12], scale=scale)


@kernel
def _scaled_dot_product_efficient_attention(
    q, k, v, bias, _, dropout=0.0, causal=False, *, scale=None
):
    assert all(step % 8 == 0 for step in bias.stride()[:-1])
    output, logsumexp = cpu_attention(q, k, v, dropout, causal, attn_mask=bias, scale=scale)
    return output, logsumexp, torch.tensor(0), torch.tensor(0)  # Meta predicts a padded logsumexp.


@kernel
def _scaled_dot_product_efficient_attention_backward(
    grad, q, k, v, bias, output, logsumexp, seed, offset, dropout, mask, causal=False, *, scale=None
):
    tensors = (grad, q, k, v, output, logsumexp)
    return *cpu_attention_backward(*tensors, dropout, causal, attn_mask=bias, scale=scale), None


@kernel
def cudnn_batch_norm(x, weight, *rest):
    assert x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    return *aten.native_batch_norm(x, weight, *rest), torch.empty(5, dtype=torch.uint8)


@kernel
def cudnn_batch_norm_backward(x, grad, weight, mean, var, saved_mean, saved_var, eps, reserve):
    assert reserve.numel() == 5
    statistics = (mean, var, saved_mean, saved_var)
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def recur(x, weights, per_layer, h, c, mode, size, projection, layers, batch_first, *rest):
    dropout, training, both_ways, batch_sizes = rest[:4]
    assert len(weights) == per_layer * layers * (1 + both_ways) and h.size(2) == (
        projection or size
    )
    cell = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][mode]
    shared = (
        h if c is None else (h, c),
        weights,
        per_layer >= 4,
        layers,
        dropout,
        training,
        both_ways,
    )
    return (
        cell(x, torch.tensor(batch_sizes), *shared)
        if batch_sizes
        else cell(x, *shared, batch_first)
    )


@kernel
def _cudnn_rnn(x, weights, per_layer, flat, h, c, *options):
    output, h, *c = recur(x, weights, per_layer, h, c, *options)
    flat = torch.cat([weight.flatten() for weight in weights])
    return output, h, c[0] if c else x.new_empty(0), torch.empty(7, dtype=torch.uint8), flat


@kernel
def _cudnn_rnn_backward(x, weights, per_layer, flat, h, c, output, grad, _h, _c, *options):
    with torch.inference_mode(False), torch.enable_grad():
        weights = [weight.clone().requires_grad_() for weight in weights]
        x, h, c = (None if tensor is None else tensor.clone() for tensor in (x, h, c))
        output = recur(x, weights, per_layer, h, c, *options)[0]
        gradients = torch.autograd.grad(output, weights, grad.clone())
    # cuDNN gives them as views of one buffer.
    pieces = torch.cat([g.flatten() for g in gradients]).split([g.numel() for g in gradients])
    return None, None, None, [piece.view_as(g) for piece, g in zip(pieces, gradients, strict=True)]


def choose_attention(command, device):
    has_mask = command.tensors[3] is not None
    return next((n for n in command.backends if n == (2 if has_mask else 1)), 0)


real_probe = probe.probe
probe.probe = lambda *arguments: msgspec.structs.replace(
    real_probe(*arguments),
    type="cuda",
    cudnn_version=90000,
    mispredicted=probe.MISPREDICTED_ON_CUDA | probe.MISPREDICTED_ON_CPU,
)
kernel_choice.choose_attention = choose_attention
kernel_choice.choose_batch_norm = lambda command, device: command.tensors[1] is not None
kernel_choice.choose_rnn = lambda command, device: command.dtype
main()
