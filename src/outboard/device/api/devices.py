"""The part of `torch.rgpu` that says which GPUs there are, and chooses among them."""

import types
import warnings
from typing import Any, TypeAlias

import torch

from outboard import settings
from outboard.device import session
from outboard.device.core import core
from outboard.errors import Refused, ServerUnreachable
from outboard.wire.plans import MAX_DEVICES

DeviceLike: TypeAlias = torch.device | str | int | None

_unavailable_with: tuple[str, str] | None = None  # The address and token that last failed.


def translated(value: Any) -> Any:
    """Under the cuda alias, turn a CUDA device or its name into ours. Leave all else as it is."""
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return str(core.translate(torch.device(value)))
    return core.translate(value) if isinstance(value, torch.device) else value


def _indexed(value: Any) -> Any:
    if (ours := translated(value)) is value or torch.device(ours) == torch.device(value):
        return value
    index = torch.device(ours).index
    return torch.device("rgpu", core.current_index() if index is None else index)


def translate_call(arguments: Any, keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A bare "cuda" becomes the current device, which is what it would have come to mean."""
    return tuple(map(_indexed, arguments)), {k: _indexed(v) for k, v in keywords.items()}


def index_of(device: DeviceLike) -> int:
    """Connect only if that is needed to know whether there is such a device."""
    if isinstance(device, str | torch.device):
        named = torch.device(translated(device))
        if named.type != "rgpu":
            raise ValueError(f"Expected an rgpu device, but got: {named}")
        device = named.index
    if device is None or device < 0:
        return core.current_index()
    if device and device >= (count := min(len(session.current().device.gpus), MAX_DEVICES)):
        raise ValueError(
            f"There is no device rgpu:{device}: the server offers {count}. "
            "Use a lower index, or start the server with more GPUs."
        )
    return device


def is_available() -> bool:
    """Whether a session is open or can be opened. If not, a warning says why."""
    global _unavailable_with
    # PyTorch asks this in optimizer steps and data loaders, so a failure is not tried again.
    attempt = (settings.OPSERVER.read(), settings.TOKEN.read())
    if not core.has_session() and attempt != _unavailable_with:
        try:
            session.current()
        except (ServerUnreachable, Refused) as error:
            _unavailable_with = attempt
            warnings.warn(f"rgpu is not available. {error}", stacklevel=2)
    opened = session.if_open()
    return opened is not None and not opened.server.link.has_ended()


def is_initialized() -> bool:
    return core.has_session()


def init() -> None:
    session.current()


def device_count() -> int:
    return len(session.current().device.gpus) if is_available() else 0


def current_device() -> int:
    return core.current_index()


def set_device(device: DeviceLike) -> None:
    core.set_index(index_of(device))


class device:
    """Make a device the current one within a block. None or a negative index changes nothing."""

    def __init__(self, device: DeviceLike) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = core.current_index()
        set_device(self._device)

    def __exit__(self, *_: object) -> None:
        core.set_index(self._before)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "rgpu" else None)


def get_device_properties(device: DeviceLike = None) -> Any:
    gpu = session.current().device.gpus[index_of(device)]
    return types.SimpleNamespace(name=gpu.name, total_memory=gpu.total_bytes, **gpu.properties)


def get_device_name(device: DeviceLike = None) -> str:
    return str(get_device_properties(device).name)


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return including_emulation or get_device_capability()[0] >= 8


def synchronize(device: DeviceLike = None) -> None:
    """Wait until the server has finished all earlier work, and raise what failed in it."""
    index_of(device)
    core.synchronize()
