"""Which of the server's GPUs a program sees under the cuda alias, by CUDA_VISIBLE_DEVICES.

As with CUDA, the variable is read when the GPU is first used. One that `outboard run` inherited was
about this machine's own GPUs, and does not count.
"""

import functools
import itertools
import os

from outboard import settings
from outboard.device import session
from outboard.device.core import core, notify
from outboard.errors import Refused, printable
from outboard.wire.handshake import DeviceFacts


@functools.cache
def _picked_by(mask: str, gpus: int) -> tuple[int, ...]:
    """As in CUDA, the list ends at the first entry that is no GPU, and a repeat voids it."""
    names = [str(index) for index in range(gpus)]
    entries = (entry.strip().lstrip("0") or entry.strip()[:1] for entry in mask.split(","))
    picked = tuple(map(int, itertools.takewhile(names.__contains__, entries)))
    if picked and len(set(picked)) == len(picked):
        return picked
    notify(
        printable(
            f"Warning: {settings.GPU_MASK}={mask[:100]!r} is ignored, because it leaves none of "
            f"the program's {gpus} GPU(s). To use the CPU, run the program without outboard."
        )
    )
    return ()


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
