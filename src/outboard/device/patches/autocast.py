"""The Python half of autocast. The core has the casts.

PyTorch's own layers and many libraries ask about CUDA's autocast, or turn it off for a block that
needs float32, whatever device they run on. So CUDA's state and ours are kept equal.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from outboard.device.kernels.cudnn import lowered
from outboard.device.planning.traits import traits_of
from outboard.imports import when_imported
from outboard.pytorch import internals, patching

_set_enabled, _set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
# torchvision runs these in float32 on CUDA, and has no such kernels for our device.
_VISION_OPERATIONS = (
    "nms",
    "deform_conv2d",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
)
_OUR_KEY = internals.DispatchKeySet(internals.parse_dispatch_key("AutocastPrivateUse1"))
_libraries: list[torch.library.Library] = []


def _mirrored(setter: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_both(*arguments: Any, **keywords: Any) -> None:
        setter(*arguments, **keywords)
        named = keywords.get("device_type", arguments[0] if arguments else None)
        source = named if isinstance(named, str) else "cuda"  # The old forms name no device.
        if target := {"cuda": "rgpu", "rgpu": "cuda"}.get(source):
            _set_enabled(target, torch.is_autocast_enabled(source))
            _set_dtype(target, torch.get_autocast_dtype(source))

    return set_both


def _in_float32(op: Any, first: torch.Tensor, *others: Any) -> Any:
    with torch.autocast("rgpu", enabled=False):
        results = op(
            *(lowered(a, torch.float32) if torch.is_tensor(a) else a for a in (first, *others))
        )
    if isinstance(results, tuple):
        return tuple(lowered(result, first.dtype) for result in results)
    return lowered(results, first.dtype)


def _cover_torchvision() -> None:
    _libraries.append(torch.library.Library("torchvision", "IMPL"))
    for name in _VISION_OPERATIONS:
        if packet := getattr(torch.ops.torchvision, name, None):
            kernel = functools.partial(_in_float32, packet.default)
            _libraries[-1].impl(name, kernel, "AutocastPrivateUse1")


def _as_on_cuda(name: str, keys: Any, *arguments: Any, **keywords: Any) -> Any:
    with internals.excluding_keys(_OUR_KEY):
        if not internals.has_kernel_for(name, "AutocastCUDA"):
            return traits_of(name).op(*arguments, **keywords)  # The rule has been removed.
        rule = torch.library.get_kernel(traits_of(name).op, "AutocastCUDA")
        return rule.call_boxed(keys, *arguments, **keywords)


def _follow_cudas_rules() -> None:
    """Give each custom operation that has a rule for CUDA the same one on our device."""
    with_kernel = internals.operations_with_kernel
    for name in set(with_kernel("AutocastCUDA")) - set(with_kernel("AutocastPrivateUse1")):
        namespace = name.partition("::")[0]
        if namespace not in ("aten", "torchvision"):
            _libraries.append(torch.library.Library(namespace, "IMPL"))
            kernel = functools.partial(_as_on_cuda, name)
            _libraries[-1].impl(name, kernel, "AutocastPrivateUse1", with_keyset=True)


def _casting_ours_too(cast: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(cast)
    def cast_both(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        is_ours = isinstance(value, torch.Tensor) and value.device.type == "rgpu"
        return cast(value, "rgpu" if is_ours and device_type == "cuda" else device_type, dtype)

    return cast_both


def _cover_custom_operations() -> None:
    for module in ("torch.amp.autocast_mode", "torch._library.custom_ops", "torch.library"):
        patching.wrap(f"{module}:_cast", _casting_ours_too)
    register = patching.original("torch.library:Library.impl")

    @functools.wraps(register)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(self, op_name, fn, dispatch_key, **options)
        if (dispatch_key or self.dispatch_key) in ("Autocast", "AutocastCUDA"):
            _follow_cudas_rules()

    patching.put("torch.library:Library.impl", impl)
    _follow_cudas_rules()


def install() -> None:
    _cover_custom_operations()
    for name in ("set_autocast_enabled", "set_autocast_dtype", "set_autocast_gpu_dtype"):
        patching.wrap(f"torch:{name}", _mirrored)
    when_imported("torchvision", _cover_torchvision)
