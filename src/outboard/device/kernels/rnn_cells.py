"""RNN cells for a CPU server. PyTorch calls fused ones for our device, and only GPUs have them."""

import torch

Tensor = torch.Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_hidden, hidden_bias) + _biased(from_input, input_bias)
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    gates = _biased(from_input, input_bias)
    reset, update, candidate = gates.chunk(3, dim=1)
    old_reset, old_update, old_candidate = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    candidate = (candidate + (reset + old_reset).sigmoid() * old_candidate).tanh()
    return (hidden - candidate) * (update + old_update).sigmoid() + candidate, gates
