"""From Dynamo's graph to forward and backward graphs of ATen operations."""

import functools
import warnings
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from outboard.device.compiling import checkpoint_rng, constants
from outboard.device.compiling.splitting import split
from outboard.errors import OutboardError
from outboard.wire.graphs import How


def compile_graph(module: torch.fx.GraphModule, examples: Any, how: How) -> Any:
    def ship(traced: torch.fx.GraphModule, _: Any) -> Any:
        checkpoint_rng.use_ours(traced)
        constants.carry_over(traced)
        return make_boxed_func(split(traced, how))

    options: dict[str, Any] = {}
    if how.compiler != "eager":
        # As Inductor itself would: what to keep for backward depends on what it can fuse.
        from torch._inductor.decomposition import select_decomp_table

        partition = functools.partial(min_cut_rematerialization_partition, compiler="inductor")
        options = {"decompositions": select_decomp_table(), "partition_fn": partition}
    trace = aot_autograd(fw_compiler=ship, keep_inference_input_mutations=True, **options)
    try:
        return trace(module, examples)
    except (RestartAnalysis, SkipFrame, OutboardError):
        raise
    except Exception as error:  # Parts of PyTorch's tracing know only its own devices.
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"rgpu runs a graph uncompiled, because PyTorch cannot trace it for this device: "
            f"{type(error).__name__}: {reason}",
            stacklevel=1,
        )
        return module.forward
