"""What `nn.TransformerEncoder` gets in place of a nested tensor, which the device does not have.

In evaluation it drops the padding of a batch, runs its layers, and pads the result with zeros. Here
the batch stays padded, and carries its mask to the kernels that mix positions.
"""

from typing import Any

import torch

from outboard.errors import ON_HOST, Unsupported
from outboard.pytorch import internals

aten = torch.ops.aten
_KEY_PADDING = 1  # A mask_type.
_MASK_POSITIONS = {
    aten._transformer_encoder_layer_fwd.default: 18,
    aten._native_multi_head_attention.default: 9,
}
# With the pointwise operations, all that a layer with hooks uses beside its attention.
_BY_POSITION = {
    *(aten.linear, aten.addmm, aten.mm, aten.view, aten._unsafe_view, aten.reshape),
    *(aten.layer_norm, aten.native_layer_norm, aten.dropout, aten.gelu, aten.relu),
    *(aten.detach, aten.alias, aten.clone, aten.contiguous, aten._to_copy, aten.to),
}


class Padded(torch.Tensor):
    dense: torch.Tensor
    is_padding: torch.Tensor

    # A layer leaves its fast path for a tensor that has this.
    __torch_function__ = internals.disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, dense: torch.Tensor, is_padding: torch.Tensor) -> "Padded":
        made = cls._make_wrapper_subclass(
            cls, dense.shape, dense.stride(), dtype=dense.dtype, device=dense.device
        )
        made.dense, made.is_padding = dense, is_padding
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Padded({self.dense!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_padding = next(
            t for t in internals.tree_leaves((args, kwargs)) if type(t) is cls
        ).is_padding
        args, kwargs = internals.tree_map_only(
            cls, lambda tensor: tensor.dense, (args, kwargs or {})
        )
        if op is aten.to_padded_tensor.default:
            return args[0].masked_fill(is_padding.to(args[0].device).unsqueeze(-1), args[1])
        if (position := _MASK_POSITIONS.get(op)) is not None:
            defaults = (argument.default_value for argument in op._schema.arguments[len(args) :])
            args = [*args, *defaults]
            args[position], args[-1] = is_padding, _KEY_PADDING
        elif op.overloadpacket not in _BY_POSITION and torch.Tag.pointwise not in op.tags:
            raise Unsupported(
                f"rgpu cannot run {op.name()} on the nested tensor inside nn.TransformerEncoder.",
                f"Make the encoder with enable_nested_tensor=False. {ON_HOST}",
            )
        result = op(*args, **kwargs)
        if isinstance(result, tuple):
            return cls(result[0], is_padding), *result[1:]
        return cls(result, is_padding)


def from_mask(batch: torch.Tensor, is_token: torch.Tensor, mask_check: bool = True) -> Padded:
    """Each row keeps as many of its first positions as its mask has tokens."""
    if mask_check and not internals.is_left_aligned(batch, is_token):
        raise RuntimeError("Mask must be left-aligned without gaps")
    positions = torch.arange(batch.size(1), device=batch.device)
    is_padding = positions >= is_token.sum(1, keepdim=True)
    return Padded(batch.masked_fill(is_padding.unsqueeze(-1), 0), is_padding)
