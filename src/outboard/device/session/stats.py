"""`rgpu.stats()`, and the report of `outboard run --stats`. Reading the figures sends nothing."""

import collections
import contextlib
import json
from pathlib import Path
from typing import Any

from outboard.device import session
from outboard.device.core import core, notify
from outboard.device.session.bottleneck import name_bottleneck
from outboard.errors import SessionLost, printable
from outboard.pytorch import internals

REPORTED_LINES = 5
_PINGS, _PING_SECONDS = 3, 1.0


def _waits_by_line() -> tuple[collections.Counter[str], dict[str, float]]:
    counts: collections.Counter[str] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    for (file, line, _), count, taken in core.waits_by_site():
        place = f"{file}:{line}" if line else "an unknown line"
        counts[place] += count
        seconds[place] += taken
    return collections.Counter(dict(counts.most_common())), seconds


def _link_figures() -> dict[str, float]:
    round_trip = running = receiving = 0.0
    if opened := session.if_open():
        gauges, handshake = opened.server.link.gauges(), opened.server.handshake_seconds
        running, receiving = gauges.running_seconds, gauges.receiving_seconds
        round_trip = min(gauges.shortest_wait_seconds or handshake, handshake)
    return {
        "round_trip_seconds": round_trip,
        "server_seconds": running,
        "upload_seconds": receiving,
    }


def _compile_seconds() -> float:
    opened, has_traced = session.if_open(), internals.is_dynamo_imported()
    tracing = internals.dynamo_times().get("total_wall_time", 0) if has_traced else 0
    return float(tracing + (opened.server.compile_seconds if opened else 0))


def read() -> dict[str, Any]:
    figures = core.traffic() | _link_figures()
    figures |= {"compile_seconds": _compile_seconds(), "waits_by_line": _waits_by_line()[0]}
    return figures | {"verdict": name_bottleneck(figures)}


def save(path: Path) -> None:
    """Leave what a problem report needs of this session."""
    if opened := session.if_open():
        gpus = ", ".join(gpu.name for gpu in opened.device.gpus)
        server = f"torch {opened.server.torch_version}, CUDA {opened.device.cuda_version}, {gpus}"
        figures = read()
        figures["waits_by_line"] = dict(figures["waits_by_line"].most_common(REPORTED_LINES))
        with contextlib.suppress(OSError):
            path.write_text(json.dumps({"server": server, "stats": figures}))


def report() -> None:
    """For the end of a program. A few pings then give the round trip of an idle link."""
    if not (opened := session.if_open()):
        return
    figures, (counts, seconds) = core.traffic(), _waits_by_line()
    with contextlib.suppress(SessionLost):
        all(opened.server.link.drain(_PING_SECONDS) for _ in range(_PINGS))
    figures |= _link_figures() | {"compile_seconds": _compile_seconds(), "waits_by_line": counts}
    places = counts.most_common(REPORTED_LINES)
    lines = [
        "Where the time went:",
        f"Round trip  {1000 * figures['round_trip_seconds']:.2f} ms",
        f"Server      {figures['server_seconds']:.2f} s, for {figures['messages']:,} messages",
        f"Waiting     {figures['wait_seconds']:.2f} s, in {figures['waits']:,} waits",
        *(f"            {seconds[at]:.2f} s, in {count:,} at {at}" for at, count in places),
        f"Uploads     {figures['upload_bytes'] / 1e6:,.1f} MB in {figures['upload_seconds']:.2f} "
        "s; "
        f"{figures['cached_bytes'] / 1e6:,.1f} MB were on the server already",
        f"Compiling   {figures['compile_seconds']:.2f} s",
        name_bottleneck(figures),
    ]
    notify(printable("\n  ".join(lines)))
