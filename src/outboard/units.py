"""Lengths of time, sizes and lists of numbers, as people type and read them."""

import itertools
import re
from collections.abc import Sequence

from outboard.errors import BadSetting

BYTES_IN = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_BY_LETTER = {unit[0].lower(): size for unit, size in BYTES_IN.items()}
_MAX_BARE_GIB = 255  # A larger number was meant in some other unit.


def parse_duration(text: str) -> int:
    """A bare number or M:S means something else to each scheduler, and to each user."""
    if found := re.fullmatch(
        r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", text.strip()
    ) or re.fullmatch(
        r"(?:(\d{1,3}(?:\.\d{1,3})?)d)?(?:(\d{1,4}(?:\.\d{1,3})?)h)?(?:(\d{1,5})m(?:in)?)?(?:(\d{1,7})s)?",
        text.lower().replace(" ", ""),
    ):
        units = zip(found.groups(), (86400, 3600, 60, 1), strict=True)
        if seconds := round(sum(float(number or 0) * unit for number, unit in units)):
            return seconds
    raise BadSetting(
        f"{text[:40]!r} is not a length of time.", "Write it as 90m, 4h, 2d or 04:00:00."
    )


def parse_seconds(text: str) -> float:
    """For our own options, in which a bare number is seconds, and 0 is allowed."""
    if found := re.fullmatch(r"(\d{1,8}(?:\.\d{1,6})?) ?s?|0+ ?[dhm]", text.strip().lower()):
        return float(found[1] or 0)
    return parse_duration(text)


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.3g} h"


def parse_size(text: str) -> int:
    """Return bytes. A small number with no unit is in GiB."""
    found = re.fullmatch(
        r"(\d{1,15}(?:\.\d{1,6})?) ?(?:([kmgt])(?:i?b)?|(b))?", text.strip().lower()
    )
    if not found or (not (found[2] or found[3]) and float(found[1]) > _MAX_BARE_GIB):
        raise BadSetting(f"{text[:40]!r} is not a size.", "Give it with its unit: 500MiB, 8GiB.")
    return int(float(found[1]) * _BY_LETTER[found[2] or found[3] or "g"])


def size_text(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "n/a"
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 1 << 30 else f"{size_bytes >> 20} MiB"


def spans(numbers: Sequence[int]) -> str:
    runs = (
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    )
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
