"""Say in a sentence what made a program slow, from its figures."""

from collections.abc import Mapping
from typing import Any

MIN_READS = 10
MIN_UPLOAD_BYTES = 8_000_000
MIN_OPERATIONS = 1000
SMALL_OPERATION_SECONDS = 50e-6  # Below this, issuing an operation costs as much as running it.
MIN_READ_SECONDS = 200e-6  # Even on loopback, both sides have to fall asleep and wake.
WORTH_NAMING = 0.25  # Of the server's own work.


def name_bottleneck(figures: Mapping[str, Any]) -> str:
    """Name the cause that cost the most seconds, unless the server's own work dwarfs it."""
    waits, messages = figures["waits"], figures["messages"]
    compiling, uploading = figures["compile_seconds"], figures["upload_seconds"]
    working = max(figures["server_seconds"] - compiling, 0)
    causes = [
        (
            WORTH_NAMING * working,
            "Nothing stands out: the time is the server's own work, or the program's.",
        )
    ]
    if waits >= MIN_READS:
        lost = min(
            figures["wait_seconds"], waits * max(figures["round_trip_seconds"], MIN_READ_SECONDS)
        )
        worst = next(iter(figures["waits_by_line"]), "")
        causes.append(
            (
                lost,
                f"Repeated host reads cost {lost:.2g} s, most at {worst}: call .item() or .cpu() "
                "only every few steps.",
            )
        )
    if figures["upload_bytes"] - figures["cached_bytes"] >= MIN_UPLOAD_BYTES:
        causes.append(
            (
                uploading,
                f"Large uploads took {uploading:.2g} s: move the data to the GPU once, or send it "
                "as uint8 and convert it there.",
            )
        )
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
    return max(causes, key=lambda cause: cause[0])[1]
