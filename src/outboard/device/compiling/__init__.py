"""torch.compile: graphs are traced here, and compiled and run on the server.

Importing Dynamo takes seconds, so nothing here does that before the program has.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.compiling import convolutions, dynamo, flex
from outboard.imports import when_imported
from outboard.pytorch import internals, patching
from outboard.wire.graphs import CompileOptions

COMPILERS = ("inductor", "eager")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile_backend(mode: str | None = None, compiler: str = "inductor") -> Callable[..., Any]:
    """Return a backend for torch.compile. With "eager", the server runs graphs as they are."""
    if mode in COMPILERS:  # The one argument may be either.
        return _backend(str(mode), None)
    if compiler not in COMPILERS:
        raise ValueError(f'compiler is {compiler!r}. Use "inductor" or "eager".')
    if mode not in (None, *MODES):
        raise ValueError(f"mode is {mode!r}. Use one of {', '.join(MODES)}.")
    return _backend(compiler, mode)


@functools.cache  # Dynamo compiles again for a backend that is not the one it had.
def _backend(compiler: str, usual_mode: str | None) -> Callable[..., Any]:
    def rgpu(module: Any, examples: Any, mode: Any = None, options: Any = None, **_: Any) -> Any:

        from outboard.device.compiling.tracing import compile_graph

        config = internals.list_mode_options(mode or usual_mode or "default") | (options or {})
        chosen: Any = (
            "max-autotune" if compiler == "inductor" and config.get("max_autotune") else compiler
        )
        return compile_graph(
            module, examples, CompileOptions(chosen, bool(config.get("triton.cudagraphs")))
        )

    return rgpu


def _uses_device(module: torch.fx.GraphModule) -> bool:
    values = internals.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return any(torch.is_tensor(value) and value.device.type == "rgpu" for value in values)


def install() -> None:
    convolutions.install()
    flex.install()
    when_imported(internals.DYNAMO, dynamo.install)
    when_imported(internals.DYNAMO, lambda: internals.register_backend(compile_backend(), "rgpu"))
    compile_here = patching.original("torch:_TorchCompileInductorWrapper.__call__")

    def compile_where_it_runs(self: Any, module: Any, examples: Any, **options: Any) -> Any:
        if not _uses_device(module):
            return compile_here(self, module, examples, **options)
        return compile_backend()(module, examples, options=self.config)

    patching.put("torch:_TorchCompileInductorWrapper.__call__", compile_where_it_runs)
