"""`outboard dashboard`: a live view of the GPUs, their holders and the queue."""

import collections
import contextlib
import time
from typing import Annotated

import typer
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from outboard.cli.host import public
from outboard.cli.lease import describe
from outboard.cli.output import AsJson, show_json
from outboard.errors import HostUnavailable, printable
from outboard.leases import client, protocol
from outboard.units import duration_text

HISTORY = 12
REFRESH_SECONDS = 1.0
_BARS = "▁▂▃▄▅▆▇█"
_COLOURS = {"free": "green", "leased": "cyan", "foreign": "yellow", "faulty": "red"}


class Board:
    def __init__(self, has_bars: bool = True) -> None:
        self._has_bars = has_bars
        self._history: dict[int, collections.deque[int | None]] = collections.defaultdict(
            lambda: collections.deque(maxlen=HISTORY)
        )

    def draw(self, seen: protocol.Snapshot) -> Group:
        table = Table(
            "GPU",
            "State",
            "Busy",
            "Memory, GiB",
            "Holder",
            "Idle",
            "Left",
            box=box.SIMPLE_HEAD,
            pad_edge=False,
        )
        for gpu in seen.gpus:
            self._history[gpu.index].append(gpu.utilization)
            table.add_row(
                *self._cells(
                    gpu, next((each for each in seen.leases if each.id == gpu.lease), None)
                )
            )
        notes = [
            *((describe(each, seen), "") for each in seen.queue),
            *((describe(each, seen), "yellow") for each in seen.leases if each.note),
            *((f"Alert: {alert}", "red") for alert in seen.alerts),
        ]
        queue = Text(f"Queue: {len(seen.queue) or 'empty'}", "bold")
        return Group(table, queue, *(Text(printable(text), style) for text, style in notes))

    def _cells(self, gpu: protocol.GpuView, lease: protocol.LeaseView | None) -> list[Text]:
        bars = "".join(
            " " if n is None else _BARS[min(n, 99) * len(_BARS) // 100]
            for n in self._history[gpu.index]
        )
        busy = "n/a" if gpu.utilization is None else f"{gpu.utilization:3}% {bars * self._has_bars}"
        total, used = gpu.total_bytes, (gpu.total_bytes or 0) - (gpu.free_bytes or 0)
        holder = (
            gpu.reason
            if gpu.state != "leased" or not lease
            else f"{lease.user}: {lease.kind} {lease.label}"
        )
        times = (lease and lease.idle_seconds, lease and lease.seconds_left)
        texts = [busy, f"{used / 2**30:.0f} of {total / 2**30:.0f}" if total else "n/a", holder]
        texts += [duration_text(seconds) if seconds else "" for seconds in times]
        name, state = (
            Text(printable(f"{gpu.index} {gpu.name or ''}")),
            Text(gpu.state, _COLOURS.get(gpu.state, "magenta")),
        )
        return [name, state, *(Text(printable(text)) for text in texts)]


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
        (screen if screen.is_terminal else Console(width=120)).print(board.draw(seen))
        return
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(board.draw(seen), console=screen, auto_refresh=False) as live,
    ):
        while True:
            live.refresh()
            time.sleep(REFRESH_SECONDS)
            try:
                live.update(board.draw(client.ask(protocol.Look())))
            except HostUnavailable as error:
                live.update(Text(str(error), "red"))
