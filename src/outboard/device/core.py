"""The native core, as the rest of the client sees it. Importing this builds it if need be."""

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, cast

import torch

from outboard.device.build import load_core

if TYPE_CHECKING:
    from outboard.device.session import Session

# A file, a line (0 if unknown), and whether the operation ran in that line's backward.
Site = tuple[str, int, bool]


class Options(NamedTuple):
    is_blocking: bool
    keeps_values: bool
    has_lazy_reads: bool
    must_pack: bool | None  # None leaves it to the link's speed.


class Gauges(Protocol):
    """Each is 0 until it is known."""

    shortest_wait_seconds: float
    running_seconds: float  # The server's time on commands.
    receiving_seconds: float  # The server's time on uploads.
    uploaded_bytes: int  # Acknowledged by the server.
    uploading_bytes: int  # Not yet acknowledged.


class Link(Protocol):
    """The connection to one session's server. Its methods still work after it has ended."""

    def last_break(self) -> tuple[str, int]:
        """Return why the connection broke, or "parked", and the last frame that arrived whole."""

    def attach(self, socket_descriptor: int) -> None:
        """Go on over a new connection, whose handshake is done."""

    def has_unconfirmed_work(self) -> bool: ...

    def last_work(self) -> int:
        """Return the number of the last command that was queued and needs no reply."""

    def drain(self, seconds: float) -> bool:
        """Wait for the server to finish, and say whether it did. Failures stay unread."""

    def take_failures(self) -> list[tuple[bytes, Site]]: ...

    def close(self, reason: str, seconds: float) -> bool:
        """End the link. Say whether the server let go of the session within that time."""

    def is_connected(self) -> bool: ...

    def has_ended(self) -> bool: ...

    def gauges(self) -> Gauges: ...


class Snapshot(Protocol):
    """A generator's state at one point of the program."""

    def restore(self, target: torch.Generator) -> bool:
        """Never wait. Return False if the snapshot is of an earlier session."""

    def reply(self) -> bytes:
        """Wait for the server's reply, which holds the state, if it has yet to come."""


class Fetch(Protocol):
    """A download that nobody waits for yet. While it lives, it serves its tensor's reads too."""

    def has_come(self) -> bool: ...

    def number(self) -> int | float | None:
        """Wait for the tensor's one element. Return None if it has no value."""

    def raise_failure(self) -> NoReturn: ...


class Capture(Protocol):
    """A CUDA graph. Making one starts its capture, on the current stream."""

    def end(self, pool: int, is_abandoned: bool) -> bytes:
        """Send it, and wait for the reply. Failures from before stay unread."""

    def site_of(self, step: int) -> Site: ...

    def replay(self) -> None: ...


class Core(Protocol):
    Snapshot: Callable[[torch.Generator], Snapshot]
    Capture: Callable[[], Capture]
    # Takes over a socket whose handshake is done and a pipe's end, and takes the memory budget.
    # The pipe gets a byte each time that the connection breaks, and is closed at the end.
    Link: Callable[[int, int, int], Link]

    def install(self, callbacks: ModuleType) -> None:
        """Register the allocator, the guard, the hooks and the kernels that run locally."""

    def register_operation(self, name: str, keyed_by_value: bool) -> None:
        """Send this operation to the server."""

    def open_session(
        self, session: "Session", link: Any, devices: int, is_cuda: bool, options: Options
    ) -> None:
        """The core keeps the session until it is abandoned."""

    def session(self) -> "Session":
        """Return the open session. If there is none, first call `callbacks.connect`."""

    def session_if_open(self) -> "Session | None": ...

    def has_ever_connected(self) -> bool: ...

    def abandon_session(self) -> None: ...

    def has_session(self) -> bool: ...

    def fail_at_exit(self) -> None: ...

    def send(self, command: bytes) -> None: ...

    def request(self, command: bytes) -> bytes:
        """Wait for the reply. Raise its failure, or an earlier one that nobody has seen."""

    def traffic(self) -> dict[str, Any]: ...

    def waits_by_site(self) -> list[tuple[Site, Site, int, float]]:
        """Return each site, the library's site under it, their waits, and those waits' seconds."""

    def fetch(self, tensor: torch.Tensor) -> Fetch | None:
        """Return None for a tensor that only an ordinary read can serve."""

    def is_plainly_readable(self, tensor: torch.Tensor) -> bool:
        """Whether it is a plain tensor on the device, and no mode, tracer or capture watches."""

    def accept_lazy_numbers(self) -> None:
        """Let `torch.tensor` and its kin take them."""

    def use_cache(self, hints: bytes) -> None:
        """Offer this session's weights to the server's upload cache."""

    def has_cache(self) -> bool: ...

    def note_weight(self, tensor: torch.Tensor) -> None:
        """This and the next two are described in csrc/session/weights.h."""

    def note_new_parameter(self, tensor: torch.Tensor) -> None: ...

    def note_new_buffer(self, next: torch.Tensor, last: torch.Tensor) -> None: ...

    def settings_digest(self) -> int: ...

    def default_generator(self, index: int) -> torch.Generator: ...

    def generator_restarts(self, index: int) -> int:
        """Count the times that a device's default generator has been seeded or restored."""

    def synchronize(self) -> None: ...

    def is_capturing(self) -> bool:
        """Whether this thread's stream is part of an open capture."""

    def forget_plans(self) -> None: ...

    def live_bytes(self, index: int) -> tuple[int, int]:
        """Return the bytes in the storages on a device: now, and at the peak."""

    def reset_peak_bytes(self, index: int) -> None: ...

    def forget_what_fitted(self) -> None:
        """Stop assuming that what has fitted before will fit again."""

    def confirm_peak(self) -> None:
        """Wait, if this step has made a new peak near the limit of memory."""

    def withhold_bytes(self, state: torch.Tensor) -> None:
        """Make every way to a CPU tensor's memory raise."""

    def supply_bytes(self, state: torch.Tensor, data: bytes) -> None:
        """Give such a tensor its memory, and stop dispatching it to Python."""

    def mark_state(self, tensor: torch.Tensor, state: int) -> None:
        """This and the next two are described in csrc/session/model_state.h."""

    def replace_state(self, next: torch.Tensor, last: torch.Tensor) -> None: ...

    def note_first_step(self, tensor: torch.Tensor) -> None: ...

    def resume_updates(self) -> None: ...

    def sync_debug_mode(self) -> int: ...

    def set_sync_debug_mode(self, mode: int) -> None: ...

    def note_synchronizing(self) -> None:
        """Warn or raise, if that mode asks for it."""

    def current_index(self) -> int: ...

    def set_index(self, index: int) -> None:
        """Make this the calling thread's device."""

    def drop_graph(self, number: int) -> None:
        """Safe in a finalizer: it neither connects, waits nor raises."""

    def alias_cuda(self, gpus: int) -> None:
        """Make cuda:N mean rgpu:N from now on, for N below `gpus`."""

    def asked_gpus(self) -> int:
        """Return that number, or 0 without the alias."""

    def show_gpus(self, gpus: int) -> None: ...

    def translate(self, device: torch.device) -> torch.device:
        """Under the alias, give rgpu:N for cuda:N. Give any other device as it is."""

    def shows_cuda(self) -> bool:
        """Whether tensors report themselves as CUDA's to code outside PyTorch."""

    def note_rgpu_import(self) -> None: ...


def notify(text: str) -> None:
    """Tell the user something. The device runs inside their program, with no command around it."""
    with contextlib.suppress(OSError, ValueError):  # A closed stderr must not cost the session.
        print(f"rgpu: {text}", file=sys.stderr, flush=True)


core = cast(Core, load_core(notify))
