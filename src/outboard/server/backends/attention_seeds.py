"""Give efficient attention's backward its dropout seed where it will look for it.

The forward leaves the seed on the host, or on the GPU if it is captured. The backward reads it in
the same way without checking, and crashes the process if it is in the other place. That happens
when a program offloads its activations, or captures only one of the two.
"""

import functools
import warnings
from typing import Any

import torch

_BACKWARD = "aten::_efficient_attention_backward"


@functools.cache
def move_seeds_as_needed() -> torch.library.Library:
    """This slows the backward a little, so it is called only once a seed may have moved."""
    native = torch.library.get_kernel(_BACKWARD, "CUDA")
    schema = torch.ops.aten._efficient_attention_backward.default._schema
    position = {argument.name: n for n, argument in enumerate(schema.arguments)}

    def backward(keys: Any, *given: Any, **keywords: Any) -> Any:
        arguments = list(given)
        if arguments[position["dropout_p"]]:
            for n in (position["philox_seed"], position["philox_offset"]):
                arguments[n] = _placed(arguments[n], arguments[position["query"]].device)
        return native.call_boxed(keys, *arguments, **keywords)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
        library.impl(_BACKWARD, backward, "CUDA", with_keyset=True)
    return library


def _placed(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not torch.cuda.is_current_stream_capturing():
        return number.cpu()
    return torch.full_like(number, number.item(), device=device) if number.is_cpu else number
