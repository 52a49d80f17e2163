"""Lengths of time, as people type and read them."""

import re

from outboard.errors import BadSetting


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


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes / 60:.3g} h"
