"""Tell the client which kernels PyTorch would choose here."""

from collections.abc import Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPES, layout_of
from outboard.wire import messages, plans

# A client whose order is still this one has not set it, and CUDA may then prefer its own.
_DEFAULT_PRIORITY = tuple(internals.attention_priority())
_CUDNN = internals.BatchNormBackend.Cudnn  # type: ignore[attr-defined]


def _examples(
    layouts: Sequence[plans.Layout | None], device: torch.device, offsets: Sequence[int] = ()
) -> list[torch.Tensor | None]:
    def example(layout: plans.Layout, offset: int) -> torch.Tensor:
        flat = torch.empty(offset + layout.span, dtype=DTYPES[layout.dtype], device=device)
        return flat.as_strided(layout.sizes, layout.strides, offset)

    pairs = zip(layouts, offsets or [0] * len(layouts), strict=True)
    return [None if layout is None else example(layout, offset) for layout, offset in pairs]


def choose_attention(command: messages.ChooseAttention, device: torch.device) -> int:
    backends = [SDPBackend(number) for number in command.backends]
    is_reordered = command.backends != tuple(n for n in _DEFAULT_PRIORITY if n in command.backends)
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(backends, is_reordered):
        tensors = _examples(command.tensors, device, command.offsets)
        for tensor, requires_grad in zip(tensors, command.requires_grad, strict=True):
            if tensor is not None:
                tensor.requires_grad_(requires_grad)
        choice: int = torch.ops.aten._fused_sdp_choice(
            *tensors, command.dropout_p, command.is_causal, enable_gqa=command.enable_gqa
        )
        return choice


def choose_batch_norm(command: messages.ChooseBatchNorm, device: torch.device) -> bool:
    x, weight, bias, mean, variance = _examples(command.tensors, device)
    if mean is None and variance is None and command.training:
        mean = variance = weight  # cuDNN trains without them, but the binding takes no None.
    tensors = (x, weight, bias, mean, variance)
    if any(tensor is None for tensor in tensors):
        return False
    select = internals.select_batch_norm_backend  # type: ignore[attr-defined]
    return bool(select(*tensors, command.training, command.eps) == _CUDNN)


def choose_rnn(command: messages.ChooseRnn, device: torch.device) -> int | None:
    """Run the smallest one. Under autocast, cuDNN has a dtype of its own choosing."""
    lower = None if command.autocast_dtype is None else DTYPES[command.autocast_dtype]
    autocast = torch.autocast(device.type, lower, enabled=lower is not None)
    with torch.inference_mode(False), torch.enable_grad(), autocast:
        x = torch.zeros(1, 1, 1, dtype=DTYPES[command.dtype], device=device, requires_grad=True)
        output, _ = torch.rnn_tanh(x, x, [x[0], x[0]], False, 1, 0.0, False, False, False)
    is_cudnn = output.grad_fn is not None and output.grad_fn.name().startswith("CudnnRnn")
    return layout_of(output).dtype if is_cudnn else None
