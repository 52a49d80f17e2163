"""The kernels of outboard's own operations: see wire/own_operations.py."""

from collections.abc import Callable
from typing import Any

from outboard.server.groups.membership import Groups
from outboard.server.operations.compiled import Graphs
from outboard.server.operations.sparse import run_sparse
from outboard.server.operations.triton_kernels import TritonKernels
from outboard.wire import own_operations, plans

# By name. Each makes the function for one plan.
OwnKernels = dict[str, Callable[[plans.Operation], Callable[..., Any]]]


def own_kernels(graphs: Graphs, triton: TritonKernels, groups: Groups) -> OwnKernels:
    return {
        own_operations.GRAPH.name: graphs.kernel_for,
        own_operations.SPARSE.name: lambda _: run_sparse,
        own_operations.KERNEL.name: lambda _: triton.launch,
        own_operations.KERNEL_TRIAL.name: lambda _: triton.try_out,
        own_operations.COLLECTIVE.name: lambda _: groups.run,
    }
