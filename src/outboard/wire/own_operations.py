"""Outboard's own operations. With a schema, each has plans, slots and failures like any other.

A row needs a kernel in `server/operations/own.py`. One whose outputs can be known without a wait
needs a planner in `device/callbacks.py` too.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class OwnOperation:
    name: str
    signature: str
    title: str  # What a failure's message calls it.
    waits: bool  # Whether its outputs' layouts depend on the data.


GRAPH = OwnOperation(
    "outboard::graph",
    "(int number, Tensor[] inputs, Tensor(a!)[] written, int[] integers, float[] reals) "
    "-> Tensor[]",
    title="A compiled graph",
    waits=False,
)
SPARSE = OwnOperation(
    "outboard::sparse",
    # Both strings are MessagePack in hex: a Node, and a SparseOutcome over the returned tensors.
    "(str call, Tensor[] inputs, Tensor(a!)[] written) -> (Tensor[], str)",
    title="A call on sparse tensors",
    waits=True,
)
KERNEL = OwnOperation(
    "outboard::kernel",
    "(int launch, Tensor[] inputs, Tensor(a!)[] written, Scalar[] numbers) -> ()",
    title="A Triton kernel",
    waits=False,
)
KERNEL_TRIAL = OwnOperation(
    "outboard::kernel_trial",
    # It compiles the kernel, may time it in milliseconds, and leaves every tensor as it was.
    "(int launch, Tensor[] inputs, Tensor[] written, Scalar[] numbers, bool times) -> float",
    title="A Triton kernel",
    waits=True,
)
COLLECTIVE = OwnOperation(
    "outboard::collective",
    # The name is PyTorch's, in `c10d`. `server/groups/collectives.py` has each one's numbers.
    "(int group, str name, Tensor[] inputs, Tensor(a!)[] written, int[] numbers) -> ()",
    title="A collective",
    waits=False,
)
OWN_OPERATIONS = {row.name: row for row in (GRAPH, SPARSE, KERNEL, KERNEL_TRIAL, COLLECTIVE)}
# These can fail halfway, and write the model's state along with tensors that are not.
UNGUARDED = (KERNEL.name, COLLECTIVE.name)
