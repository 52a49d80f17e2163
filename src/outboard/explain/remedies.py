"""Fit a cause's remedies to the program that failed, and to the facts that its log gives."""

import re

from outboard.explain import signs
from outboard.explain.advice import ADVICE

_MAX_NUMBER_DIGITS = 9


def fitted(
    cause: str, remedies: tuple[str, ...], surroundings: bytes
) -> tuple[str, tuple[str, ...]]:
    """Return a summary that stands for the cause's, if any, and the remedies, likeliest first."""
    summary, steps = "", list[str]()
    for advice in ADVICE:
        found = advice.cause == cause and signs.compiled(advice.amid).search(surroundings)
        if not found or (advice.not_amid and signs.compiled(advice.not_amid).search(surroundings)):
            continue
        number = (re.findall(rb"\d+", found[0]) or [b""])[-1][:_MAX_NUMBER_DIGITS].decode()
        steps += [step.replace("{number}", number) for step in advice.remedies]
        summary = summary or advice.summary.replace("{number}", number)
        if advice.is_whole:
            return summary, tuple(steps)
    return summary, (*steps, *remedies)
