"""nn.DataParallel. Its copies between GPUs are native code that knows only CUDA."""

from collections.abc import Sequence
from typing import Any

import torch

from outboard.device.alias.callers import replace
from outboard.device.session.visible import count
from outboard.pytorch import patching


def _gpu(index: int) -> torch.device:
    return torch.device("rgpu", index)


def _broadcast(tensor: torch.Tensor, indices: Sequence[int]) -> list[torch.Tensor]:
    return [tensor.detach().to(_gpu(index)) for index in indices]


def _broadcast_coalesced(tensors: Any, indices: Sequence[int], _: int) -> list[list[torch.Tensor]]:
    return [[tensor.detach().to(_gpu(index)) for tensor in tensors] for index in indices]


def _scatter(tensor: torch.Tensor, indices: Sequence[int], sizes: Any, dim: int, _: Any) -> Any:
    pieces = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(indices), dim)
    return [piece.to(_gpu(index)) for piece, index in zip(pieces, indices, strict=False)]


def _gather(tensors: Sequence[torch.Tensor], dim: int, index: int) -> torch.Tensor:
    device = torch.device("cpu") if index == -1 else _gpu(index)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def install() -> None:
    for function in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        patching.put(f"torch._C:{function.__name__}", function)
    replace("torch.cuda.nccl:is_available", lambda tensors: False)
    module = "torch.nn.parallel.data_parallel"
    replace(f"{module}:_get_all_device_indices", lambda: list(range(count())))
    replace(f"{module}:_get_available_device_type", lambda: "rgpu")
