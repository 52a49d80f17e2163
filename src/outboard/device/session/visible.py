"""Which of the server's GPUs a program sees under the cuda alias, by CUDA_VISIBLE_DEVICES.

As with CUDA, the variable is read when the GPU is first used. One that `outboard run` inherited was
about this machine's own GPUs, and does not count.
"""

import functools
import os

from outboard import settings
from outboard.device import session
from outboard.device.core import core, notify
from outboard.errors import Refused
from outboard.gpus import allocation
from outboard.wire.handshake import DeviceFacts


@functools.cache
def _picked_by(mask: str, gpus: int) -> tuple[int, ...]:
    if not (picked := allocation.indices_in(mask, gpus)):
        notify(allocation.ignored(mask, gpus))
    return picked


def picked() -> tuple[int, ...]:
    """Return the server's numbers for the GPUs that a new session asks for. None means all."""
    mask, gpus = os.environ.get(settings.GPU_MASK), core.asked_gpus()
    if not gpus or mask is None or mask == os.environ.get(settings.INHERITED_MASK.name):
        return ()
    return _picked_by(mask[: settings.MAX_VALUE_CHARS], gpus)


def count() -> int:
    opened = session.if_open()
    return opened.shown_gpus if opened else len(picked()) or core.asked_gpus()


def show(device: DeviceFacts) -> int:
    """Fix the count for a session that is opening, and return it."""
    if (shown := count()) > (offered := len(device.gpus)):
        raise Refused(
            f"The program has --gpus {core.asked_gpus()}, and the server offers {offered}.",
            "Ask for fewer, or start the server with more.",
        )
    core.show_gpus(shown)
    return shown
