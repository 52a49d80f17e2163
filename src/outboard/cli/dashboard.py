"""`outboard dashboard`: a live view of the GPUs, their holders and the queue."""

import collections
import contextlib
import os
import sys
import time
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from outboard.cli.host import public, sensors
from outboard.cli.lease import describe, gpus_of
from outboard.cli.output import AsJson, show_json
from outboard.errors import HostUnavailable, printable
from outboard.leases import client, protocol
from outboard.units import duration_text

HISTORY, _NARROW_HISTORY, _WIDE = 12, 4, 110
REFRESH_SECONDS = 1.0
_BARS = "▁▂▃▄▅▆▇█"
_COLOURS = {
    "free": "green",
    "leased": "cyan",
    "shared": "cyan",
    "foreign": "yellow",
    "faulty": "red",
}


class Board:
    def __init__(self, has_bars: bool = True) -> None:
        self._has_bars = has_bars
        self._history: dict[int, collections.deque[int | None]] = collections.defaultdict(
            lambda: collections.deque(maxlen=HISTORY)
        )

    def draw(self, seen: protocol.Snapshot, width: int, height: int | None = None) -> Group:
        """Each GPU and each note takes one line. Alerts come first, should the screen be full."""
        table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), expand=True)
        for title in ("GPU", "State", "Busy", "GiB", "Heat", "Power", "Holder", "Idle", "Left"):
            table.add_column(title, no_wrap=True, ratio=1 if title == "Holder" else None)
        for gpu in seen.gpus:
            self._history[gpu.index].append(gpu.utilization)
            leases = [each for each in seen.leases if gpu in gpus_of(each, seen)]
            table.add_row(*self._cells(gpu, leases, is_wide=width >= _WIDE))
        notes = [
            *((f"Alert: {alert}", "red") for alert in seen.alerts),
            *((describe(each, seen), "yellow") for each in seen.leases if each.note),
        ]
        if width < _WIDE:  # The table has no room for a drain's reason.
            drains = dict.fromkeys(gpu.reason for gpu in seen.gpus if gpu.state == "drained")
            notes += [(f"Drained: {reason}", "magenta") for reason in drains]
        queue = [(describe(each, seen), "") for each in seen.queue]
        room = max((height or sys.maxsize) - len(seen.gpus) - 3, 4)
        notes = _at_most(notes, max(room - len(queue), room // 2))
        lines = [*notes, (f"Queue: {len(queue) or 'empty'}", "bold")]
        lines += _at_most(queue, room - len(notes))
        texts = (Text(_one_line(t), style, no_wrap=True, overflow="ellipsis") for t, style in lines)
        return Group(table, *texts)

    def _cells(
        self, gpu: protocol.GpuView, leases: list[protocol.LeaseView], is_wide: bool
    ) -> list[Text]:
        history = list(self._history[gpu.index])[-HISTORY if is_wide else -_NARROW_HISTORY :]
        bars = "".join(" " if n is None else _BARS[min(n, 99) * len(_BARS) // 100] for n in history)
        busy = "n/a" if gpu.utilization is None else f"{gpu.utilization:3}% {bars * self._has_bars}"
        total, used = gpu.total_bytes, (gpu.total_bytes or 0) - (gpu.free_bytes or 0)
        lease, holder = leases[0] if len(leases) == 1 else None, gpu.reason
        if leases and gpu.state in ("leased", "shared", "mig"):
            users = ", ".join(each.user for each in leases)
            holder = f"{users}: {lease.kind} {lease.label}" if lease else users
        times = (lease and lease.idle_seconds, lease and lease.seconds_left)
        texts = [busy, f"{used / 2**30:.0f}/{total / 2**30:.0f}" if total else "n/a"]
        texts += [*sensors(gpu), holder, *(duration_text(n) if n else "" for n in times)]
        model = (gpu.name or "").removeprefix("NVIDIA ").removeprefix("GeForce ")
        name = f"{gpu.index} {model[: 24 if is_wide else 9]}"
        state = Text(gpu.state, _COLOURS.get(gpu.state, "magenta"))
        return [Text(_one_line(name)), state, *(Text(_one_line(text)) for text in texts)]


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _at_most(lines: list[tuple[str, str]], count: int) -> list[tuple[str, str]]:
    more = f"and {len(lines) - count + 1} more: `outboard host status` has them all", "dim"
    return lines if len(lines) <= count else [*lines[: count - 1], more]


def dashboard(
    once: Annotated[bool, typer.Option("--once", help="Print it once, and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show each GPU's health, use and holder, and the queue. Ctrl-C leaves."""
    seen = client.ask(protocol.Look(is_fresh=True))
    if as_json:
        show_json(public(seen))
        return
    screen = Console(highlight=False)
    board = Board(screen.encoding.startswith("utf"))
    if once or not screen.is_terminal:
        page = screen if screen.is_terminal or "COLUMNS" in os.environ else Console(width=120)
        page.print(board.draw(seen, page.width, page.height if screen.is_terminal else None))
        return
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(board.draw(seen, *screen.size), console=screen, auto_refresh=False) as live,
    ):
        while True:
            live.refresh()
            time.sleep(REFRESH_SECONDS)
            try:
                live.update(board.draw(client.ask(protocol.Look()), *screen.size))
            except HostUnavailable as error:
                live.update(Text(str(error), "red"))
