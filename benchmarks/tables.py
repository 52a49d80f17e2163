"""Samples, their ratios, and the Markdown tables that show them."""

import statistics
from collections.abc import Sequence

Samples = dict[str, list[dict[str, float]]]


def spread(values: Sequence[float], scale: float = 1) -> str:
    """The median, then the lowest and the highest."""
    middle, low, high = (scale * pick(values) for pick in (statistics.median, min, max))
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2 if middle >= 0.1 else 3
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def column(samples: Samples, name: str, key: str = "seconds") -> list[float]:
    return [sample[key] for sample in samples[name]]


def ratios(samples: Samples, above: str, below: str, key: str = "seconds") -> list[float]:
    pairs = zip(column(samples, above, key), column(samples, below, key), strict=True)
    return [a / b for a, b in pairs]


def print_row(*cells: object, is_head: bool = False) -> None:
    print("\n" * is_head + "| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_head:
        print("|" + "---|" * len(cells))


class Targets:
    def __init__(self) -> None:
        self.problems: list[str] = []

    def judge(self, what: str, target: str, is_met: bool) -> str:
        if not is_met:
            self.problems.append(f"{what} missed its target, {target}.")
        return f"{target}: {'met' if is_met else 'MISSED'}"

    def fail_row(self, title: str, error: Exception, cells: int) -> None:
        """The other rows go on."""
        self.problems.append(f"{title} failed: {error}")
        print_row(title, *[""] * (cells - 1), f"FAILED: {' '.join(str(error).split())[:120]}")

    def finish(self) -> int:
        """Print the problems, and return the exit code."""
        print("", *self.problems, sep="\n")
        return 1 if self.problems else 0
