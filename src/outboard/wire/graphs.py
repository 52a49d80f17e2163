"""Compiled graphs and calls on sparse tensors, as data.

Each runs as one of the operations in own_operations.py.
"""

from typing import Any, Literal, TypeAlias

from outboard.wire.plans import Count, Record

MAX_GRAPH_NODES = 200_000
# The server imports these packages when a client names one of their operations.
KNOWN_LIBRARIES = ("torchvision", "torchaudio")
# For each sparse layout, the methods that give its dense parts, in its constructor's order.
SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


class Plain(Record, frozen=True, tag=0):
    """A number, a string or None."""

    value: Any


class Ref(Record, frozen=True, tag=1):
    """An earlier value. The call's inputs are numbered first, in order, and then the nodes."""

    number: Count


class Items(Record, frozen=True, tag=2):
    items: "tuple[Value, ...]"


class Named(Record, frozen=True, tag=3):
    """A dtype, a layout or a memory format, by its name in `torch`."""

    name: str


class CallDevice(Record, frozen=True, tag=4):
    """The device that the call runs on."""


class Sparse(Record, frozen=True, tag=5):
    layout: str
    sizes: tuple[Count, ...]
    parts: tuple[Ref, ...]
    is_coalesced: bool


Value: TypeAlias = Plain | Ref | Items | Named | CallDevice | Sparse


class Node(Record, frozen=True, tag=0):
    name: str
    schema_digest: int
    arguments: tuple[Value, ...]
    keywords: dict[str, Value]


class Pick(Record, frozen=True, tag=1):
    """One result of a node that has several."""

    source: Ref
    index: Count


class Flex(Record, frozen=True, tag=2):
    """Flex attention. Its two functions take PyTorch's indices, and then their own tensors."""

    score: "Graph"
    mask: "Graph"
    options: dict[str, Any]
    # The query, key and value, the block mask's parts, the scale, and each function's tensors.
    arguments: Items
    # For a backward: the gradients of its results, and which of the score's tensors need one.
    gradients: Items | None = None
    wanted: tuple[bool, ...] = ()


class Result(Record, frozen=True):
    source: Ref
    # Its dimensions, from the longest stride to the shortest. None leaves it as it was made.
    order: tuple[Count, ...] | None


class CompileOptions(Record, frozen=True):
    compiler: Literal["eager", "inductor", "max-autotune"]
    captures: bool  # The program asked for CUDA graphs.


class Graph(Record, frozen=True):
    inputs: Count
    nodes: tuple[Node | Pick | Flex, ...]
    results: tuple[Result, ...]
    options: CompileOptions


class SparseOutcome(Record, frozen=True):
    results: tuple[Value, ...]
    # By position in the schema: sparse arguments that the operation gave other parts.
    replaced: dict[int, Sparse]
