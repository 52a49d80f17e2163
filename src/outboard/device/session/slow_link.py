"""Say once, unasked, that the link bounds a run. Its user would otherwise blame the GPU."""

import threading
import time

from outboard.device.core import Link, notify
from outboard.device.session import progress, stats
from outboard.device.session.bottleneck import BOUND_SHARE, link_causes, link_share
from outboard.errors import ON_HOST, printable

LOOK_SECONDS = 5.0
LOOKS = 2  # In a row, so that one checkpoint is no verdict.
NEARBY_SECONDS, NEARBY_BYTES_PER_SECOND = 0.001, 200e6  # This machine itself is no link.

_has_told = threading.Event()


def watch(link: Link) -> None:
    if not _has_told.is_set():
        threading.Thread(target=_watch, args=(link,), name="rgpu-link", daemon=True).start()


def _is_nearby(figures: dict[str, float]) -> bool:
    moved = figures["bytes_out"] + figures["bytes_in"]
    moving = figures["upload_seconds"] + figures["download_seconds"]
    is_fast = moved >= NEARBY_BYTES_PER_SECOND * moving or moving < BOUND_SHARE * LOOK_SECONDS
    return figures["round_trip_seconds"] < NEARBY_SECONDS and is_fast


def _watch(link: Link) -> None:
    before, in_a_row = stats.totals(), 0
    while not _has_told.is_set():
        time.sleep(LOOK_SECONDS)
        if link.has_ended():
            return
        now = stats.totals()
        lately = {key: now[key] - before[key] for key in now}
        lately["round_trip_seconds"], before = now["round_trip_seconds"], now
        share = link_share(lately)
        # A model's first upload ends, and has a progress bar.
        is_bound = share >= BOUND_SHARE and not progress.moving and not _is_nearby(lately)
        in_a_row = in_a_row + 1 if is_bound else 0
        if in_a_row >= LOOKS and (causes := link_causes(now | stats.lines(), stats.options())):
            _has_told.set()
            advice = f"{max(causes)[1]} {ON_HOST}"
            notify(printable(f"The link takes {share:.0%} of this run's time. {advice}"))
