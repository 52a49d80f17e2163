"""This process's session: what it holds, and how to send commands in it.

The core owns the open session, and `opening.py` makes one at first use. Whatever is valid only for
one session is a field here, so that it ends with that session.
"""

import operator
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from outboard.device.core import Link, Options, Site, core
from outboard.device.session.corrections import Corrections
from outboard.device.session.expected_failures import ExpectedFailures
from outboard.device.session.reconnect import Reconnector
from outboard.device.session.steps import Steps
from outboard.errors import ProtocolError
from outboard.wire import messages, packing
from outboard.wire.caching import HINT_BYTES, key_of
from outboard.wire.commands import Command
from outboard.wire.handshake import DeviceFacts


@dataclass(eq=False)
class Server:
    """The link to a session's server, and what is known of that side."""

    link: Link
    reconnector: Reconnector
    torch_version: str
    handshake_seconds: float
    cached: frozenset[bytes]  # The starts of the keys in its upload cache.
    defined_graphs: set[int] = field(default_factory=set)
    defined_kernels: set[int] = field(default_factory=set)
    compile_seconds: float = 0


@dataclass(eq=False)
class Session:
    device: DeviceFacts
    server: Server
    shown_gpus: int  # Under the cuda alias: how many the program sees.
    corrections: Corrections
    expected_failures: ExpectedFailures
    options: Options
    opened_at: float = field(default_factory=time.monotonic)
    steps: Steps = field(default_factory=Steps)
    # By the number of the failed command. A poisoned tensor can be read long after its failure.
    failure_sites: OrderedDict[int, Site] = field(default_factory=OrderedDict)
    is_loss_reported: bool = False
    has_peers: bool = False  # Whether other ranks may need the work that it has queued.
    # What the open CUDA graph capture must keep alive, beyond its tensors.
    needed_by_capture: list[object] = field(default_factory=list)
    # cuDNN's choices, and its dropout state on each device with the generator's restarts then.
    batch_norm_choices: dict[Hashable, bool] = field(default_factory=dict)
    rnn_dtypes: dict[messages.ChooseRnn, torch.dtype | None] = field(default_factory=dict)
    dropout_states: dict[torch.device, tuple[int, torch.Tensor]] = field(default_factory=dict)


def current() -> Session:
    """Return this process's session, and open one if there is none."""
    return core.session()


def if_open() -> Session | None:
    return core.session_if_open()


def send(command: Command) -> None:
    core.send(messages.encode(command))


def request(command: Command) -> messages.Reply:
    return messages.decode_reply(core.request(messages.encode(command)))


def value_of(reply: bytes) -> Any:
    done = messages.decode_reply(reply)
    if not isinstance(done, messages.Done):
        raise ProtocolError(f"The server answered with {type(done).__name__}, not a value.")
    return done.value


def ask(command: Command) -> Any:
    return value_of(core.request(messages.encode(command)))


def key_if_cached(piece: memoryview) -> bytes:
    """Return the key of a piece of an upload if the server should have it, or else nothing."""
    key, opened = key_of(piece), if_open()
    return key if opened and key[:HINT_BYTES] in opened.server.cached else b""


def pack_piece(piece: bytes, start: int, *layout: Any) -> bytes:
    return packing.pack(piece, start, packing.form_of(*layout))


def configure() -> None:
    """Send PyTorch's global settings. The core calls this when one has changed."""
    default_dtype: Any = str(torch.get_default_dtype()).removeprefix("torch.")
    deterministic: Any = torch.get_deterministic_debug_mode()
    switches = operator.attrgetter(*messages.BACKEND_SWITCHES)(torch.backends)
    send(messages.Configure(default_dtype, deterministic, switches))


def await_link() -> None:
    """The core calls this when it has to wait while the link is down."""
    if opened := if_open():
        opened.server.reconnector.await_link()
