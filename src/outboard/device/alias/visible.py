"""Which of the server's GPUs the program sees, by CUDA_VISIBLE_DEVICES.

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


class Visible:
    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._shown = gpus  # In the open session.

    def picked(self) -> tuple[int, ...]:
        mask = os.environ.get(settings.GPU_MASK)
        if mask is None or mask == os.environ.get(settings.INHERITED_MASK.name):
            return ()
        return _picked_by(mask[: settings.MAX_VALUE_CHARS], self._gpus)

    def count(self) -> int:
        return self._shown if core.has_session() else len(self.picked()) or self._gpus

    def on_connect(self, device: DeviceFacts) -> None:
        self._shown = self.count()
        if self._shown > len(device.gpus):
            raise Refused(
                f"The program has --gpus {self._gpus}, and the server offers {len(device.gpus)}.",
                "Ask for fewer, or start the server with more.",
            )
        core.show_gpus(self._shown)


def install(gpus: int) -> Visible:
    visible = Visible(gpus)
    session.choose_gpus = visible.picked
    session.on_connect.insert(0, visible.on_connect)
    return visible
