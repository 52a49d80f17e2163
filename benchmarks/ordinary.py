"""Time ordinary programs natively and over three links, side by side. Print Markdown tables.

The exit code is 1 if a result differs from the native one.
"""

import argparse
import contextlib
import math
import statistics
import subprocess
import sys

from contenders import start
from tables import Samples, Targets, column, print_row, ratios, spread

TOLERANCE = 1e-3
HOME, LAZY = "30 ms, 50 Mbit/s", "The same, `--lazy-reads`"
# The round trip in seconds, and bytes per second.
LINKS = {
    "Loopback": None,
    "1 ms, 1 Gbit/s": (0.001, 1e9 / 8),
    HOME: (0.03, 50e6 / 8),
    LAZY: (0.03, 50e6 / 8),
}


def measure(device: str, rounds: int, targets: Targets) -> dict[str, Samples]:
    with contextlib.ExitStack() as stack:
        script = "ordinary_programs.py"
        native = stack.enter_context(start("native", sys.executable, device, script=script))
        contenders = {"Native": native}
        for name, link in LINKS.items():
            variables = {"RGPU_LAZY_READS": str(int(name == LAZY))}
            contenders[name] = stack.enter_context(
                start("alias", sys.executable, device, bool(link), None, script, variables)
            )
            if link:
                contenders[name].set_link(*link)
        measured: dict[str, Samples] = {}
        for program in native.ask("names"):
            results = {who: each.ask("run", program)["result"] for who, each in contenders.items()}
            for who, result in results.items():
                if not math.isclose(result, results["Native"], rel_tol=TOLERANCE):
                    targets.problems.append(f"{program} gave {result} under {who}: {results}.")
            samples = measured[program] = {who: [] for who in contenders}
            for _ in range(rounds):
                for who, contender in contenders.items():
                    samples[who].append(contender.ask("run", program))
        return measured


def print_tables(measured: dict[str, Samples]) -> None:
    print_row("A step, ms", "Native", *LINKS, is_head=True)
    for program, samples in measured.items():
        print_row(program, *(spread(column(samples, who), 1e3) for who in samples))
    print_row("÷ native", *LINKS, is_head=True)
    for program, samples in measured.items():
        print_row(program, *(spread(ratios(samples, who, "Native")) for who in LINKS))
    head = ("Waits", "Waits, `--lazy-reads`", "kB over loopback", "kB at 50 Mbit/s")
    print_row("In a step", *head, is_head=True)
    for program, samples in measured.items():
        waits = (statistics.median(column(samples, who, "waits")) for who in (HOME, LAZY))
        moved = (statistics.median(column(samples, who, "bytes")) for who in ("Loopback", HOME))
        print_row(program, *(f"{n:.2f}" for n in waits), *(f"{n / 1e3:,.1f}" for n in moved))


def draw(measured: dict[str, Samples], file: str, device: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8.5, 4.8), layout="constrained")
    colours = ("#888888", "#a9c7f0", "#1d63c4", "#c2570c", "#eaa468")
    for nth, (who, colour) in enumerate(zip(("Native", *LINKS), colours, strict=True)):
        times = [[1e3 * s for s in column(samples, who)] for samples in measured.values()]
        middles = [statistics.median(each) for each in times]
        below = [middle - min(each) for middle, each in zip(middles, times, strict=True)]
        above = [max(each) - middle for middle, each in zip(middles, times, strict=True)]
        rows = [row + (nth - 2) / 6 for row in range(len(times))]
        axes.barh(
            rows, middles, 1 / 6, xerr=(below, above), color=colour, label=who.replace("`", "")
        )
    axes.set_yticks(range(len(measured)), [name.replace("`", "") for name in measured])
    axes.set(xlabel=f"ms per step, median and range (server device: {device})", xscale="log")
    axes.set_xlim(left=1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(file, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda or cpu; the default is cuda if there is one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE.svg", help="where to draw the times")
    options, targets = parser.parse_args(), Targets()
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    device = options.device or ("cpu" if subprocess.call(probe) else "cuda")
    print(f"Device {device}. Median (lowest–highest) of {options.rounds} rounds.")
    measured = measure(device, options.rounds, targets)
    print_tables(measured)
    if options.chart:
        draw(measured, options.chart, device)
    return targets.finish()


if __name__ == "__main__":
    sys.exit(main())
