"""The streams and events of `torch.rgpu`. All of a device's streams are one on the server."""

from typing import Any, Self

import torch

from outboard.device.api.devices import DeviceLike, index_of
from outboard.device.core import core
from outboard.errors import ON_HOST, Unsupported
from outboard.pytorch import internals


class _AnyEvent(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Event)


class Event(metaclass=_AnyEvent):
    """Makes a plain torch.Event, because PyTorch refuses to time one against a subclass."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        if interprocess:
            raise Unsupported(
                "An event cannot be shared between processes: each has a session of its own.",
                f"Use multiprocessing's own Event. {ON_HOST}",
            )
        if torch.compiler.is_compiling():  # A graph can only use an event that was made outside.
            internals.graph_break()
        return torch.Event("rgpu", enable_timing=enable_timing)


class Stream(torch.Stream):
    priority = 0  # There is one real stream, so none can come first.

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("rgpu", index_of(device)))  # type: ignore[call-arg]

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    @property
    def cuda_stream(self) -> int:
        """A number that tells streams apart, and is 0 for the default stream. It is no address."""
        return self.stream_id


def _with_id(stream_id: int, index: int) -> Stream:
    kind = int(internals.DeviceType.PrivateUse1)  # type: ignore[call-overload]
    return Stream(stream_id=stream_id, device_index=index, device_type=kind)


def current_stream(device: DeviceLike = None) -> Stream:
    index = index_of(device)
    return _with_id(torch.accelerator.current_stream(index).stream_id, index)


def default_stream(device: DeviceLike = None) -> Stream:
    return _with_id(0, index_of(device))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(_with_id(stream.stream_id, stream.device_index))


class StreamContext:
    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self._before = core.current_index(), current_stream(self.stream.device_index)
            set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        if self.stream is not None:
            set_stream(self._before[1])
            core.set_index(self._before[0])


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
