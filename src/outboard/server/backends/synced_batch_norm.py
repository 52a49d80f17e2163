"""The kernels of SyncBatchNorm, which PyTorch has only for CUDA, for the test mode."""

from typing import Any

import torch

Tensor = torch.Tensor


def _exact(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _spread(by_channel: Tensor, x: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (x.dim() - 2))


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_exact(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    sizes = counts.to(means.dtype)[:, None]
    total = sizes.sum()
    mean = (sizes * means).sum(0) / total
    variances = torch.where(sizes > 0, inverse_deviations.pow(-2) - eps, 0)
    squares = (sizes * (variances + (means - mean).square())).sum(0)
    for running, new in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, inverse: Tensor, _: float
) -> Tensor:
    scale = inverse if weight is None else inverse * weight
    y = (_exact(x) - _spread(mean, x)) * _spread(scale, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


def _reduce_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *wanted: bool
) -> tuple[Tensor | None, ...]:
    total = _exact(gradient).sum(_others(x))
    centred = (_exact(gradient) * (_exact(x) - _spread(mean, x))).sum(_others(x))
    dtype = total.dtype if weight is None else weight.dtype
    found = total, centred, (centred * inverse).to(dtype), total.to(dtype, copy=True)
    return tuple(each if ok else None for each, ok in zip(found, (wanted[0], *wanted), strict=True))


def _gradient(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count, scale = counts.sum(), inverse if weight is None else inverse * weight
    along = (_exact(x) - _spread(mean, x)) * _spread(inverse.square() * centred / count, x)
    return ((_exact(gradient) - _spread(total / count, x) - along) * _spread(scale, x)).to(x.dtype)


KERNELS: dict[str, Any] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _reduce_gradient,
    "batch_norm_backward_elemt": _gradient,
}
