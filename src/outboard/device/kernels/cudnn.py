"""Send batch norm and RNNs to cuDNN, as PyTorch does for a CUDA tensor but not for ours."""

from collections.abc import Sequence
from typing import Any

import torch

from outboard.device import session
from outboard.device.core import core
from outboard.pytorch import internals
from outboard.pytorch.layouts import DTYPE_NUMBERS, DTYPES, layout_of
from outboard.wire import messages

aten = torch.ops.aten
Tensor = torch.Tensor

RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}  # cudnnRNNMode_t
# cuDNN refuses larger batches, in evaluation and in training.
_BATCH_LIMITS = (65535, 880801)


def lowered(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a tensor, if autocast would."""
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_eligible else tensor


def _is_real(tensor: Tensor) -> bool:
    """The server cannot be asked about fake tensors, and has no use for empty ones."""
    is_subclass = internals.dispatch_keys_of(tensor).has(internals.DispatchKey.Python)
    return not (is_subclass and internals.is_fake(tensor)) and tensor.numel() > 0


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    vectors = (weight, bias, mean, variance)
    if not (cudnn_enabled and _is_real(x) and _cudnn_takes(x, vectors, training, eps)):
        return aten.batch_norm.default.decompose(x, *vectors, training, momentum, eps, False)
    x = x.contiguous(memory_format=_nearest_format(x))
    dense = (None if vector is None else vector.contiguous() for vector in vectors)
    return aten.cudnn_batch_norm.default(x, *dense, training, momentum, eps)[0]


def _nearest_format(x: Tensor) -> torch.memory_format:
    if x.is_contiguous() or x.dim() not in (4, 5) or x.stride(1) != 1:
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def _cudnn_takes(x: Tensor, vectors: Sequence[Tensor | None], training: bool, eps: float) -> bool:
    if x.dim() < 2 or any(v is not None and v.numel() != x.size(1) for v in vectors):
        return False  # The composite kernel has the usual message for this.
    kind = (
        (x.dtype, x.dim(), x.size(0) <= _BATCH_LIMITS[training], x.numel() < 2**31 - 1),
        tuple(None if vector is None else vector.dtype for vector in vectors),
        (training, eps >= 0, eps >= 1e-5, internals.is_cudnn_enabled()),
    )
    choices = session.current().batch_norm_choices
    if kind not in choices:
        layouts = tuple(None if t is None else layout_of(t) for t in (x, *vectors))
        choices[kind] = session.ask(messages.ChooseBatchNorm(layouts, training, eps))
    return choices[kind]


def rnn(cell: str, overload: str, *arguments: Any) -> Any:
    """Run `aten::<cell>.input`, or `.data` for packed sequences."""
    x = arguments[0]
    may_use_cudnn = _is_real(x) and x.is_floating_point() and internals.is_cudnn_enabled()
    if not (may_use_cudnn and (dtype := _rnn_dtype(x))):
        return getattr(getattr(aten, cell), overload).decompose(*arguments)
    if overload == "data":
        _, sizes, hidden, weights, has_biases, layers, dropout, training, both_ways = arguments
        batch_sizes, batch_first = sizes.tolist(), False
    else:
        _, hidden, weights, has_biases, layers, dropout, training, both_ways = arguments[:-1]
        batch_sizes, batch_first = [], arguments[-1]
    h, c = hidden if cell == "lstm" else (hidden, None)
    if torch.is_autocast_enabled("rgpu"):
        x, h, *weights = (lowered(tensor, dtype) for tensor in (x, h, *weights))
        c = None if c is None else lowered(c, dtype)
    hidden_size = h.size(2) if c is None else c.size(2)
    projection_size = 0 if h.size(2) == hidden_size else h.size(2)
    weights_per_layer = (4 if has_biases else 2) + (projection_size > 0)
    # With no flat buffer, cuDNN packs the weights itself: one copy of them for each call.
    output, h, c, _, _ = aten._cudnn_rnn.default(
        *(x, weights, weights_per_layer, None, h, c, RNN_MODES[cell], hidden_size),
        *(projection_size, layers, batch_first, dropout, training, both_ways, batch_sizes),
        _dropout_state(dropout, x.device) if training and dropout > 0 else None,
    )
    return (output, h, c) if cell == "lstm" else (output, h)


def _rnn_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype that cuDNN would run in, or None if the server's GPU would not use it."""
    is_cast = torch.is_autocast_enabled("rgpu")
    autocast_dtype = DTYPE_NUMBERS[torch.get_autocast_dtype("rgpu")] if is_cast else None
    question = messages.ChooseRnn(DTYPE_NUMBERS[x.dtype], autocast_dtype, x.device.index)
    answers = session.current().rnn_dtypes
    if question not in answers:
        answers[question] = DTYPES.get(session.ask(question))
    return answers[question]


def _dropout_state(dropout: float, device: torch.device) -> Tensor:
    """cuDNN keeps its own random state. As on CUDA, a seeding or a restore draws it again."""
    restarts, states = core.generator_restarts(device.index), session.current().dropout_states
    if device not in states or states[device][0] != restarts:
        seed = torch.empty((), dtype=torch.int64, device=device).random_().item()
        state = aten._cudnn_init_dropout_state.default(
            dropout, True, seed, dtype=torch.uint8, device=device
        )
        states[device] = restarts, state
    return states[device][1]
