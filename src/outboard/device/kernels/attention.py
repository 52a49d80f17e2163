"""Send the attention kernel that PyTorch would choose on the server's device.

PyTorch picks it by device type before the device sees the call, and would pick the math path for
ours: far slower, and far hungrier for memory.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from outboard.device import session
from outboard.pytorch import internals
from outboard.pytorch.layouts import META, hint_of, layout_of
from outboard.wire import messages

_HEAD_ALIGNMENT = 8
_MAX_OFFSET = 16  # A multiple of every alignment that a kernel asks for, in elements.


def ask_attention(
    tensors: Sequence[torch.Tensor | None],
    requires_grad: Sequence[bool],
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
    backends: Sequence[int],
    index: int,
) -> int:
    """The core calls this once for each class of inputs, and remembers the answer."""
    layouts = tuple(None if tensor is None else layout_of(tensor) for tensor in tensors)
    offsets = tuple(0 if t is None else int(t.storage_offset()) % _MAX_OFFSET for t in tensors)
    options = (dropout_p, is_causal, enable_gqa, tuple(backends), index)
    return int(
        session.ask(messages.ChooseAttention(layouts, offsets, tuple(requires_grad), *options))
    )


def attention_examples(traced: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Stand in for traced tensors, at their present sizes. Give none if those are unknown."""
    examples: list[torch.Tensor | None] = []
    for tensor in traced:
        if tensor is None:
            examples.append(None)
            continue
        sizes, strides = ([hint_of(n) for n in part] for part in (tensor.shape, tensor.stride()))
        offset = hint_of(tensor.storage_offset())
        if None in (*sizes, *strides, offset):
            return []
        with internals.without_torch_dispatch():
            example = torch.empty(0, dtype=tensor.dtype, device=META)
            examples.append(example.set_(example.untyped_storage(), offset, sizes, strides))
    return examples


def flash_attention_on_cuda(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stand in for the CPU's flash kernel, which PyTorch calls for every device but its own."""
    if attn_mask is not None:
        raise NotImplementedError("CUDA's flash attention takes no mask.")
    width = query.size(-1)
    if padding := -width % _HEAD_ALIGNMENT:
        query, key, value = (F.pad(tensor, (0, padding)) for tensor in (query, key, value))
    scale = 1 / math.sqrt(width) if scale is None else scale
    output, logsumexp, *_ = torch.ops.aten._scaled_dot_product_flash_attention.default(
        query, key, value, dropout_p, is_causal, scale=scale
    )
    return output[..., :width] if padding else output, logsumexp
