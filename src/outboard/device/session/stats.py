"""`rgpu.stats()`, and the report of `outboard run --stats`. Reading the figures sends nothing."""

import collections
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from outboard.device import session
from outboard.device.core import Options, core, notify
from outboard.device.session.bottleneck import link_share, name_bottleneck
from outboard.errors import SessionLost, printable
from outboard.pytorch import internals

REPORTED_LINES = 5
_PINGS, _PING_SECONDS = 3, 1.0
_SERVERS_FIGURES = ("round_trip_seconds", "server_seconds", "upload_seconds")


def _waits_by_line() -> tuple[collections.Counter[str], dict[str, float], dict[str, str]]:
    """Return each line's waits, their seconds, and the library's line that made the most."""
    counts: collections.Counter[str] = collections.Counter()
    seconds: dict[str, float] = collections.defaultdict(float)
    libraries: dict[str, str] = {}
    for site, library, count, taken in sorted(core.waits_by_site(), key=lambda row: -row[2]):
        place = f"{site[0]}:{site[1]}" if site[1] else "an unknown line"
        if place not in counts and library[1]:
            libraries[place] = f"{library[0]}:{library[1]}"
        counts[place] += count
        seconds[place] += taken
    return collections.Counter(dict(counts.most_common())), seconds, libraries


def totals() -> dict[str, Any]:
    """The figures that are plain numbers. Any thread may read them."""
    round_trip = running = receiving = elapsed = 0.0
    if opened := session.if_open():
        gauges, handshake = opened.server.link.gauges(), opened.server.handshake_seconds
        running, receiving = gauges.running_seconds, gauges.receiving_seconds
        round_trip = min(gauges.shortest_wait_seconds or handshake, handshake)
        elapsed = time.monotonic() - opened.opened_at
    return core.traffic() | {
        "round_trip_seconds": round_trip,
        "server_seconds": running,
        "upload_seconds": receiving,
        "session_seconds": elapsed,
    }


def options() -> Options | None:
    opened = session.if_open()
    return opened.options if opened else None


def _compile_seconds() -> float:
    opened, has_traced = session.if_open(), internals.is_dynamo_imported()
    tracing = internals.dynamo_times().get("total_wall_time", 0) if has_traced else 0
    return float(tracing + (opened.server.compile_seconds if opened else 0))


def lines() -> dict[str, Any]:
    counts, _, libraries = _waits_by_line()
    return {"waits_by_line": counts, "library_lines": libraries}


def _figures() -> dict[str, Any]:
    figures = totals() | lines()
    return figures | {"compile_seconds": _compile_seconds(), "link_share": link_share(figures)}


def read() -> dict[str, Any]:
    figures = _figures()
    figures["verdict"] = name_bottleneck(figures, options())
    del figures["library_lines"]
    return figures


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
    figures, (_, seconds, libraries) = _figures(), _waits_by_line()
    with contextlib.suppress(SessionLost):
        all(opened.server.link.drain(_PING_SECONDS) for _ in range(_PINGS))
    settled = totals()
    figures |= {key: settled[key] for key in _SERVERS_FIGURES}
    megabytes = {key: f"{value / 1e6:,.1f} MB" for key, value in settled.items() if "bytes" in key}
    rows = [
        "Where the time went:",
        f"Round trip  {1000 * figures['round_trip_seconds']:.2f} ms",
        f"Server      {figures['server_seconds']:.2f} s, for {figures['messages']:,} messages",
        f"Waiting     {figures['wait_seconds']:.2f} s, in {figures['waits']:,} waits",
        *(
            f"            {seconds[at]:.2f} s, in {count:,} at {at}"
            + (f", through {libraries[at]}" if at in libraries else "")
            for at, count in figures["waits_by_line"].most_common(REPORTED_LINES)
        ),
        f"Uploads     {megabytes['upload_bytes']} in {figures['upload_seconds']:.2f} s; "
        f"{megabytes['cached_bytes']} were on the server already, and packing spared "
        f"{megabytes['spared_bytes']}",
        f"Downloads   {megabytes['download_bytes']} in {figures['download_seconds']:.2f} s",
        f"Compiling   {figures['compile_seconds']:.2f} s",
        name_bottleneck(figures, options()),
    ]
    notify(printable("\n  ".join(rows)))
