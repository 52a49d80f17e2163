"""Tensors that multiprocessing pickles for another process.

CUDA's would be shared, so that each process sees the other's writes. Sessions share nothing, and a
copy would hide that. So only a pool's result, which its worker lets go of, is copied. Otherwise the
error goes to whoever would be left waiting.
"""

import importlib
import sys
import traceback
from multiprocessing import context, queues, reduction
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from outboard.errors import ON_HOST, Unsupported, raise_unsupported

_REFUSAL = (
    "A tensor on the remote GPU cannot be sent to another process, because each process has a "
    f"session of its own. Send tensor.cpu(), and move it to the GPU there. {ON_HOST}"
)
_PLUMBING = ("multiprocessing.reduction", "multiprocessing.connection", __name__)
_RESULTS = {("multiprocessing.pool", "worker"), ("concurrent.futures.process", "_sendback_result")}


def arrive(data: Any, index: int) -> torch.UntypedStorage:
    if not hasattr(torch, "rgpu"):
        importlib.import_module("rgpu")
    return torch.from_numpy(data).to(f"rgpu:{index}").untyped_storage()


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "rgpu":
        return reduce_storage(storage)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    places = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames]
    senders = [place for place in places if place[0] not in (*_PLUMBING, queues.__name__)]
    if senders and senders[0] in _RESULTS:
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
        return arrive, (data.numpy(), storage.device.index)
    # Starting a process raises in its parent, and a pool passes the error on to the task's owner.
    handlers = (
        frame.f_locals.get("onerror") for frame in frames if frame.f_code.co_name == "_feed"
    )
    is_executors = next(handlers, None) not in (None, queues.Queue._on_queue_feeder_error)  # type: ignore[attr-defined]
    is_task = is_executors or ("multiprocessing.pool", "_handle_tasks") in places
    if is_task or context.get_spawning_popen() is not None:
        raise Unsupported(_REFUSAL)
    return raise_unsupported, (_REFUSAL,)


def install() -> None:
    reduction.register(torch.UntypedStorage, _reduce_storage)
