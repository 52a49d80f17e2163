"""The kernels of outboard's own operations: see wire/own_operations.py."""

from collections.abc import Callable
from typing import Any

from outboard.server.operations.compiled import Graphs
from outboard.server.operations.sparse import run_sparse
from outboard.wire import own_operations, plans

# By name. Each makes the function for one plan.
OwnKernels = dict[str, Callable[[plans.Operation], Callable[..., Any]]]


def own_kernels(graphs: Graphs) -> OwnKernels:
    return {
        own_operations.GRAPH.name: graphs.kernel_for,
        own_operations.SPARSE.name: lambda _: run_sparse,
    }
