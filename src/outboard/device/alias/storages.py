"""Checkpoints under the alias: they are saved as CUDA's, and CUDA's load onto the device."""

from typing import Any

import torch

from outboard.device.alias.callers import by_caller, show_is_cuda, shown, translate_arguments_of
from outboard.device.api.devices import index_of, translate_call, translated
from outboard.device.core import core
from outboard.pytorch import patching

_BEFORE_CUDAS = 15  # PyTorch asks its packages in order, and CUDA's is 20.


def _tag(storage: Any) -> str | None:
    is_shown = storage.device.type == "rgpu" and core.shows_cuda()
    return f"cuda:{storage.device.index}" if is_shown else None


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != "cuda":
        return None
    try:
        device = translated(location)
    except RuntimeError as error:
        raise RuntimeError(f'{error} Or load with map_location="cuda:0".') from None
    return torch.serialization.default_restore_location(storage, device)


def install() -> None:
    torch.serialization.register_package(_BEFORE_CUDAS, _tag, _restore)
    translate_arguments_of("torch.storage:_to")
    make = patching.original("torch:UntypedStorage.__new__")

    def make_translated(cls: type, *arguments: Any, **keywords: Any) -> Any:
        return make(cls, *arguments, **translate_call((), keywords)[1])

    def cuda(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return storage.to(device=torch.device("rgpu", index_of(device)), non_blocking=non_blocking)

    patching.put("torch:UntypedStorage.__new__", staticmethod(make_translated))
    patching.put("torch:UntypedStorage.cuda", cuda)
    for kind in ("UntypedStorage", "TypedStorage"):
        show_is_cuda(f"torch:{kind}.is_cuda", lambda storage: storage.untyped().device)
    true_device = patching.original("torch:TypedStorage.device").fget
    answer = by_caller(lambda self: shown(true_device(self)), true_device)
    patching.put("torch:TypedStorage.device", property(answer))
