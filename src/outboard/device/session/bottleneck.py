"""Say in a sentence what made a program slow, from its figures."""

from collections.abc import Mapping
from typing import Any

from outboard.device.core import Options
from outboard.errors import ON_HOST

BOUND_SHARE = 0.5
MIN_READS = 10
MIN_TRANSFER_BYTES = 8_000_000
MIN_OPERATIONS = 1000
SMALL_OPERATION_SECONDS = 50e-6  # Below this, issuing an operation costs as much as running it.
MIN_READ_SECONDS = 200e-6  # Even on loopback, both sides have to fall asleep and wake.
WORTH_NAMING = 0.25  # Of the server's own work.


def _round_trips_seconds(figures: Mapping[str, Any]) -> float:
    round_trip = max(figures["round_trip_seconds"], MIN_READ_SECONDS)
    return float(min(figures["wait_seconds"], figures["waits"] * round_trip))


def link_share(figures: Mapping[str, Any]) -> float:
    """The share of the time in which the program stood still for the link, and not the server."""
    busy = _round_trips_seconds(figures) + figures["upload_seconds"] + figures["download_seconds"]
    lost = min(busy, figures["wait_seconds"] + figures["stall_seconds"])
    return min(float(lost / figures["session_seconds"]), 1) if figures["session_seconds"] else 0


def link_causes(figures: Mapping[str, Any], options: Options | None) -> list[tuple[float, str]]:
    """Return the seconds that each use of the link cost, with what would help most."""
    causes = []
    if figures["waits"] >= MIN_READS:
        lost, worst = _round_trips_seconds(figures), next(iter(figures["waits_by_line"]), "")
        library = figures["library_lines"].get(worst)
        place = f"{worst}, through {library}" if library else worst
        remedy = "call .item() or .cpu() only every few steps"
        if not (options and options.has_lazy_reads):
            remedy = f"try `outboard run --lazy-reads`, or {remedy}"
        causes.append((lost, f"Repeated host reads cost {lost:.2g} s, most at {place}: {remedy}."))
    if figures["upload_bytes"] - figures["cached_bytes"] >= MIN_TRANSFER_BYTES:
        taken = figures["upload_seconds"]
        remedy = "move the data to the GPU once, or send it as uint8 and convert it there"
        if options and options.must_pack is False:
            remedy = f"unset RGPU_COMPRESS, or {remedy}"
        causes.append((taken, f"Large uploads took {taken:.2g} s: {remedy}."))
    if figures["download_bytes"] >= MIN_TRANSFER_BYTES:
        taken = figures["download_seconds"]
        remedy = "save checkpoints less often, and reduce results on the GPU"
        causes.append((taken, f"Large downloads took {taken:.2g} s: {remedy}."))
    return causes


def name_bottleneck(figures: Mapping[str, Any], options: Options | None) -> str:
    """Name the cause that cost the most seconds, unless the server's own work dwarfs it."""
    waits, messages, compiling = figures["waits"], figures["messages"], figures["compile_seconds"]
    working = max(figures["server_seconds"] - compiling, 0)
    causes = [
        (
            WORTH_NAMING * working,
            "Nothing stands out: the time is the server's own work, or the program's.",
        ),
        *link_causes(figures, options),
    ]
    if messages >= max(MIN_OPERATIONS, 10 * waits) and working < messages * SMALL_OPERATION_SECONDS:
        causes.append(
            (
                working,
                f"Small batches leave the GPU idle, at {1e6 * working / messages:.0f} µs for each "
                "operation: use larger ones, or torch.compile.",
            )
        )
    if compiling > working:
        causes.append(
            (
                compiling,
                f"Compilation took {compiling:.2g} s, which this run is too short to repay: drop "
                "torch.compile, or time only the later steps.",
            )
        )
    worst = max(causes, key=lambda cause: cause[0])[1]
    share = link_share(figures)
    way_out = f" {ON_HOST}" if share >= BOUND_SHARE else ""
    return f"{worst} The link took {share:.0%} of the run.{way_out}"
