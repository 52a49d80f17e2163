"""The device's kernels for PyTorch's collectives. Each queues one message, and is then done.

The server runs it in its turn, so whatever is queued later sees its result.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from outboard.device import session
from outboard.device.core import core
from outboard.device.distributed import members
from outboard.errors import ON_HOST, Unsupported
from outboard.pytorch import internals, patching
from outboard.wire import plans

_MESSAGES = "send_and_receive"
_PREMULTIPLIED_SUM = 8
_REFUSED = {
    "recv_any_source_": "Receiving from any rank",
    "allgather_coalesced_": "all_gather_coalesced",
}
_SENT = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("gather_", "gather_into_tensor_", "scatter_", "alltoall_", "alltoall_base_"),
)


def plan(operation: plans.Operation) -> tuple[plans.Operation, tuple[plans.Output, ...]]:
    return operation, ()


def _finished(tensors: Sequence[torch.Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(list(tensors))
    return internals.work_from_future(future)


def _send(member: members.Member, name: str, read: Any, written: Any, numbers: Any) -> None:
    torch.ops.outboard.collective.default(member.number(), name, read, written, numbers)


def _collective(name: str, schema: Any, *given: Any) -> Any:
    """Its first argument is written. If there is another before the group, that is read."""
    values = dict(zip((argument.name for argument in schema.arguments), given, strict=False))
    group = dist.ProcessGroup.unbox(values["process_group"])
    results = written = internals.tree_leaves(given[0])
    read = [] if given[1] is values["process_group"] else internals.tree_leaves(given[1])
    numbers = [values["reduce_op"].op()] if "reduce_op" in values else []
    if numbers == [_PREMULTIPLIED_SUM]:
        raise Unsupported("PREMUL_SUM does not work on a remote GPU.", f"Multiply first. {ON_HOST}")
    numbers += [values["root_rank"]] if "root_rank" in values else []
    if name == "alltoall_base_":
        numbers += [len(given[3]), *given[3], *given[4]]
    if name == "broadcast_" and values["root_rank"] == group.rank():
        read, written = written, []
    _send(members.member_of(group), name, read, written, numbers)
    work = _finished(results).boxed()
    return (given[0], work) if len(schema.returns) == 2 else work


def _refuse(what: str, *_: Any) -> None:
    raise Unsupported(f"{what} does not work on a remote GPU.", "NCCL lacks it too.")


def _send_message(tensors: Any, group: Any, peer: int, tag: int) -> Any:
    _send(members.member_of(dist.ProcessGroup.unbox(group)), _MESSAGES, tensors, [], [peer, tag])
    return _finished(tensors).boxed()


class _Receive:
    """Those from one rank are matched in the order in which they were posted."""

    def __init__(self, member: members.Member, tensors: Any, peer: int, tag: int) -> None:
        self._member, self._tensors, self._source = member, tensors, [peer, tag]
        member.receives.append(self)

    def wait(self, timeout: Any = None) -> bool:
        posted = self._member.receives
        while self in posted:
            posted.remove(first := next(each for each in posted if each._source == self._source))
            _send(self._member, _MESSAGES, [], first._tensors, first._source)
        return True

    is_completed = is_success = wait

    def get_future(self) -> Any:
        self.wait()
        return _finished(self._tensors).get_future()


def _receiving(usual: Any) -> Any:
    def receive(group: Any, tensors: Any, srcRank: int, tag: int) -> Any:
        if not tensors[0].is_rgpu:
            return usual(group, tensors, srcRank, tag)
        return _Receive(members.member_of(group), tensors, srcRank, tag)

    return receive


def batching(usual: Any) -> Callable[..., Any]:
    def batch_isend_irecv(p2p_op_list: Any) -> Any:
        if not (p2p_op_list and all(each.tensor.is_rgpu for each in p2p_op_list)):
            return usual(p2p_op_list)
        sends = [each for each in p2p_op_list if each.op is dist.isend]
        receives = [each for each in p2p_op_list if each.op is not dist.isend]
        member = members.member_of(p2p_op_list[0].group or dist.group.WORLD)
        numbers = [number for each in (*sends, *receives) for number in (each.group_peer, each.tag)]
        tensors = ([each.tensor for each in part] for part in (sends, receives))
        _send(member, _MESSAGES, *tensors, numbers)  # type: ignore[call-arg]
        return [_finished([each.tensor]) for each in p2p_op_list]

    return batch_isend_irecv


def _meeting(usual: Any) -> Any:
    def barrier(group: Any, *given: Any, **named: Any) -> Any:
        """NCCL's waits for the GPU, and programs time their steps by that."""
        if (member := members.find(group)) is None:
            return usual(group, *given, **named)
        for options in (*given, *named.values()):
            if getattr(options, "device", None) is not None and options.device.type == "rgpu":
                options.device, options.device_ids = torch.device("cpu"), []
        if member.is_like_nccl and session.if_open():
            core.synchronize()
        return usual(group, *given, **named)

    return barrier


@functools.cache
def install() -> torch.library.Library:
    kernels = {name: functools.partial(_refuse, what) for name, what in _REFUSED.items()}
    for name in _SENT:
        if op := getattr(torch.ops.c10d, name, None):
            kernels[name] = functools.partial(_collective, name, op.default._schema)
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
        for name, kernel in (kernels | {"send": _send_message}).items():
            library.impl(name, kernel, "PrivateUse1", allow_override=True)
    patching.wrap("torch.distributed:ProcessGroup.recv", _receiving)
    patching.wrap("torch.distributed:ProcessGroup.barrier", _meeting)
    return library
