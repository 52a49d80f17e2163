"""How each of PyTorch's collectives is started on a real group."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from outboard.pytorch import internals

Tensors = list[torch.Tensor]
# It takes the group, what is read, what is written, and then the numbers.
Start = Callable[..., Any]


def _options(kind: str, op: int | None = None, root: int | None = None) -> Any:
    options = getattr(internals.c10d, f"{kind}Options")()
    if op is not None:
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(op))
    if root is not None:
        options.rootRank = root
    return options


def _nested(tensors: Tensors) -> list[Tensors]:
    """Only the root has any."""
    return [tensors] if tensors else []


def _exchange(group: Any, read: Tensors, written: Tensors, count: int, *splits: int) -> Any:
    parts = list(splits[:count]), list(splits[count:])
    return group.alltoall_base(written[0], read[0], *parts, _options("AllToAll"))


def _gather_into(group: Any, read: Tensors, written: Tensors, root: int) -> Any:
    parts = list(written[0].view(group.size(), *read[0].shape)) if group.rank() == root else []
    return group.gather(_nested(parts), read, _options("Gather", root=root))


def _flat(start: Start) -> Start:
    """NCCL takes these in any shape, and Gloo only in some."""

    def start_flat(group: Any, read: Tensors, written: Tensors, *numbers: int) -> Any:
        return start(group, [t.reshape(-1) for t in read], [t.view(-1) for t in written], *numbers)

    return start_flat


STARTS: dict[str, Start] = {
    "allreduce_": lambda g, r, w, op: g.allreduce(w, _options("Allreduce", op)),
    "allreduce_coalesced_": lambda g, r, w, op: g.allreduce_coalesced(
        w, _options("AllreduceCoalesced", op)
    ),
    "reduce_": lambda g, r, w, op, root: g.reduce(w, _options("Reduce", op, root)),
    "broadcast_": lambda g, r, w, root: g.broadcast(r or w, _options("Broadcast", root=root)),
    "allgather_": lambda g, r, w: g.allgather([w], r),
    "_allgather_base_": lambda g, r, w: g._allgather_base(w[0], r[0]),
    "allgather_into_tensor_coalesced_": lambda g, r, w: g.allgather_into_tensor_coalesced(w, r),
    "reduce_scatter_": lambda g, r, w, op: g.reduce_scatter(w, [r], _options("ReduceScatter", op)),
    "_reduce_scatter_base_": lambda g, r, w, op: g._reduce_scatter_base(
        w[0], r[0], _options("ReduceScatter", op)
    ),
    "reduce_scatter_tensor_coalesced_": lambda g, r, w, op: g.reduce_scatter_tensor_coalesced(
        w, r, _options("ReduceScatter", op)
    ),
    "gather_": lambda g, r, w, root: g.gather(_nested(w), r, _options("Gather", root=root)),
    "gather_into_tensor_": _gather_into,
    "scatter_": lambda g, r, w, root: g.scatter(w, _nested(r), _options("Scatter", root=root)),
    "alltoall_": lambda g, r, w: g.alltoall(w, r, _options("AllToAll")),
    "alltoall_base_": _exchange,
}
for _name in (
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
):
    STARTS[_name] = _flat(STARTS[_name])
# Its numbers are the peer and the tag of each tensor: first of those sent, then of those received.
SEND_AND_RECEIVE = "send_and_receive"


def send_and_receive(
    group: Any, read: Tensors, written: Tensors, *numbers: int
) -> tuple[list[Any], list[Any]]:
    """Return the work of the sends, which need not be waited for, and the rest."""
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    copies = [tensor.clone() for tensor in read]  # The program may change them meanwhile.
    device = [*read, *written][0].device
    if is_batch := device.type == "cuda" and len(pairs) > 1:
        group._start_coalescing(device)
    sends = [group.send([each], *pair) for each, pair in zip(copies, pairs, strict=False)]
    rest = [
        group.recv([each], *pair) for each, pair in zip(written, pairs[len(read) :], strict=True)
    ]
    return ([], [group._end_coalescing(device)]) if is_batch else (sends, rest)
