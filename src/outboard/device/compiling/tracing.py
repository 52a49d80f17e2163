"""From Dynamo's graph to forward and backward graphs of ATen operations."""

import functools
import warnings
from typing import Any

import torch

from outboard.device.compiling import checkpoint_rng, constants
from outboard.device.compiling.splitting import split
from outboard.errors import OutboardError
from outboard.pytorch import internals
from outboard.wire.graphs import CompileOptions


def compile_graph(
    module: torch.fx.GraphModule, examples: Any, compile_options: CompileOptions
) -> Any:
    def ship(traced: torch.fx.GraphModule, _: Any) -> Any:
        checkpoint_rng.use_ours(traced)
        constants.carry_over(traced)
        return internals.make_boxed_func(split(traced, compile_options))

    options: dict[str, Any] = {}
    if compile_options.compiler != "eager":
        # As Inductor itself would: what to keep for backward depends on what it can fuse.

        partition = functools.partial(internals.min_cut_partition, compiler="inductor")
        options = {"decompositions": internals.select_decomp_table(), "partition_fn": partition}
    trace = internals.aot_autograd(fw_compiler=ship, keep_inference_input_mutations=True, **options)
    try:
        return trace(module, examples)
    except (internals.RestartAnalysis, internals.SkipFrame, OutboardError):
        raise
    except Exception as error:  # Parts of PyTorch's tracing know only its own devices.
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"rgpu runs a graph uncompiled, because PyTorch cannot trace it for this device: "
            f"{type(error).__name__}: {reason}",
            stacklevel=1,
        )
        return module.forward
