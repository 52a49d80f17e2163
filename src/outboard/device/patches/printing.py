"""Print a tensor in one wait. PyTorch's formatter reads its elements one at a time."""

import functools
import math
from typing import Any

import torch

from outboard.device.core import core
from outboard.pytorch import internals, patching


def _shown_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor that prints the same. Of a large one, only the corners travel."""
    edge, threshold = internals.print_options.edgeitems, internals.print_options.threshold
    cut = [dim for dim, size in enumerate(tensor.shape) if size > 2 * edge + 1]
    if tensor.numel() <= threshold or not cut:
        return tensor.cpu()
    for dim in cut:  # One element stays in the middle, to be left out.
        ends = tensor.narrow(dim, 0, edge + 1), tensor.narrow(dim, tensor.size(dim) - edge, edge)
        tensor = torch.cat(ends, dim)
    # It is repeated until the tensor is over the threshold again.
    corners, dim = tensor.cpu(), cut[0]
    repeats = math.floor(threshold) * corners.size(dim) // corners.numel() + 1
    order = [*range(edge), *[edge] * max(repeats, 1), *range(edge + 1, 2 * edge + 1)]
    return corners.index_select(dim, torch.tensor(order, device="cpu"))


def install() -> None:
    format_elements = patching.original("torch._tensor_str:_tensor_str")

    @functools.wraps(format_elements)
    def format_here(tensor: torch.Tensor, indent: int) -> Any:
        if core.is_plainly_readable(tensor):
            with internals.without_torch_function():
                tensor = _shown_part(tensor)
        return format_elements(tensor, indent)

    patching.put("torch._tensor_str:_tensor_str", format_here)
