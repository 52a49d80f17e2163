"""What differs between a CUDA server and a CPU one: memory, time, and moving bytes."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from outboard.wire.messages import MemoryUse

Fill = Callable[[memoryview], None]


class DeviceGraph(Protocol):
    def replay(self) -> None: ...


class Backend(Protocol):
    """A session's devices. An `index` is the client's: the N of rgpu:N."""

    devices: Sequence[torch.device]  # Looking here does not start to use one.
    default_generators: Sequence[torch.Generator]
    is_capturing: bool

    def device(self, index: int) -> torch.device: ...

    def bind(self, index: int, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, made to run with this device and its generator as the defaults."""

    def synchronize(self) -> None: ...

    def capture(
        self,
        index: int,
        run: Callable[[], None],
        generators: Sequence[torch.Generator],
        shares_with: DeviceGraph | None,
    ) -> DeviceGraph | None:
        """Make a graph of what `run` launches. A device with no graphs does not call it."""

    def configure_allocator(self, settings: str) -> str | None:
        """Return why they cannot be followed, if so."""

    def restore(self, generator: torch.Generator, state: bytes) -> int:
        """Set a generator's state, and return its initial seed."""

    def record(self, index: int) -> Any:
        """Return a mark of the moment when the device gets to this point."""

    def elapsed_ms(self, start: Any, end: Any) -> float: ...

    def memory(self, index: int, action: str) -> MemoryUse: ...

    def limit_memory(self, index: int, fraction: float | None) -> float:
        """Set the session's share of a device, within the server's own limit, and return it."""

    def budget_bytes(self) -> int:
        """Return the most that this session could hold now on the fullest of its devices."""

    def reserve(self, index: int, sizes_bytes: Sequence[int], live_bytes: int) -> int:
        """Raise if storages of these sizes do not fit. Return what would be left after them."""

    def holders(self) -> str:
        """Say who has the memory of the devices in use, if that can be known."""

    def release_free_memory(self) -> None:
        """Give unused memory back to the system. This is called when the session is idle."""

    def expect_upload(self, storage: torch.UntypedStorage) -> None: ...

    def store(self, storage: torch.UntypedStorage, offset: int, size: int, fill: Fill) -> None:
        """Let `fill` write at most CHUNK_BYTES, which the caller has checked to fit."""

    def load(self, storage: torch.UntypedStorage, offset: int, size: int) -> memoryview:
        """Return at most CHUNK_BYTES, valid until the storage changes."""


def try_allocating(sizes_bytes: Sequence[int], device: torch.device) -> None:
    blocks = [torch.UntypedStorage(size, device=device) for size in sizes_bytes]
    blocks.clear()


def memory_at(address: int, size: int) -> memoryview:
    # Not Tensor.numpy(), after which a storage can never be resized.
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def set_state(generator: torch.Generator, state: bytes) -> int:
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)).initial_seed()


class DeviceBroken(Exception):
    """The device can run nothing more in this process, as after a device-side assert."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(str(error).strip().partition("\n")[0])
