"""Follow the client's global settings, and tell it which kernels PyTorch would choose here."""

import operator
from collections.abc import Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from outboard import settings
from outboard.server.memory.layouts import DTYPES, layout_of
from outboard.wire import messages, plans

# A client whose order is still this one has not set it, and CUDA may then prefer its own.
_DEFAULT_PRIORITY = tuple(torch._C._get_sdp_priority_order())
_CUDNN = torch._C._BatchNormBackend.Cudnn  # type: ignore[attr-defined]
_MATMUL, _HOST_MATMUL = "cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision"
_CONVOLUTION, _RNN = "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"

Switches = dict[str, bool | str]

_followed: messages.Configure | None = None  # Like the settings themselves, it is the process's.


def followed() -> messages.Configure | None:
    return _followed


def follow(command: messages.Configure | None) -> None:
    global _followed
    if command is None or command is _followed:
        return
    _followed = command
    torch.set_default_dtype(getattr(torch, command.default_dtype))
    if torch.get_deterministic_debug_mode() != command.deterministic:
        torch.set_deterministic_debug_mode(command.deterministic)
    switches = dict(zip(messages.BACKEND_SWITCHES, command.switches, strict=True))
    switches |= _tf32_overrides(switches, settings.TF32.read())
    _set_older_switches(switches)
    for path, value in switches.items():
        owner_path, _, name = path.rpartition(".")
        owner = operator.attrgetter(owner_path)(torch.backends)
        if getattr(owner, name) != value:
            setattr(owner, name, value)


def _tf32_overrides(switches: Switches, is_allowed: bool | None) -> Switches:
    if is_allowed is False:
        return dict.fromkeys((_MATMUL, _HOST_MATMUL, _CONVOLUTION, _RNN), "ieee")
    return {_MATMUL: "tf32"} if is_allowed and switches[_MATMUL] == "none" else {}


def _set_older_switches(switches: Switches) -> None:
    """Inductor reads these, and reading one raises if it disagrees with the newer ones."""
    fast = "medium" if switches[_HOST_MATMUL] == "bf16" else "high"
    torch.set_float32_matmul_precision(fast if switches[_MATMUL] == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = switches[_CONVOLUTION] == "tf32"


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
    select = torch._C._select_batch_norm_backend  # type: ignore[attr-defined]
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
