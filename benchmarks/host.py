"""What a step costs the host: an unchanged cuda program through outboard, against native CUDA.

On the stand-in GPU kernels are free, so all that is left is PyTorch's cost and ours. Noise only
ever adds time, so the verdict goes by the least of the rounds, which alternate.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

import instructions
from contenders import Contender, WorkloadFailed, start
from tables import Samples, Targets, column, print_row, ratios, spread
from workloads import WORKLOADS

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import stand_in

EAGER, REPLAY = "fused-small", "fused-captured"
# The most that each may take, of native's time. A replay is held to native's eager step.
TARGETS = {EAGER: 0.75, "fused-item": 0.95, "decoding": 1.15, "small-ops": 1.20, REPLAY: 0.02}
STEPS = 15
TRITON = "triton"
TARGETS[TRITON] = 1.0  # For the time in the program's own thread. The server launches it natively.
TOO_CLOSE_TO_TIME = 0.05


def measure(pair: list[Contender], name: str, rounds: int) -> Samples:
    for contender in pair:
        contender.ask("build", EAGER if name == REPLAY and contender.name == "native" else name)
        contender.ask("sample", 3 * STEPS)
    samples: Samples = {contender.name: [] for contender in pair}
    for number in range(rounds):
        for contender in pair[:: -1 if number % 2 else 1]:
            samples[contender.name].append(contender.ask("sample", STEPS))
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["stand-in", "cuda"], default="stand-in")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--instructions", action="store_true", help="count them for every row")
    options = parser.parse_args()
    if options.device == "stand-in":
        os.environ.update(stand_in.variables())
    targets, to_count = Targets(), []
    print(f"Device {options.device}. {options.rounds} rounds of {STEPS} steps.")
    head = ("Native, ms", "Outboard, ms", "Least ÷ least", "Within a round", "Target")
    print_row("Step", *head, is_head=True)
    with (
        start("native", sys.executable, "cuda") as native,
        start("alias", sys.executable, "cuda") as ours,
    ):
        for name in options.only:
            title = WORKLOADS[name].title
            try:
                samples = measure([native, ours], name, options.rounds)
            except WorkloadFailed as error:
                targets.fail_row(title, error, len(head))
                continue
            key = "queueing" if name == TRITON else "seconds"
            theirs, mine = (min(column(samples, who, key)) for who in ("native", "alias"))
            ratio, target = mine / theirs, TARGETS[name]
            is_judged = options.device == "stand-in"  # A real GPU's kernels are in both times.
            verdict = targets.judge(title, f"≤ {target:.2f}", ratio <= target) if is_judged else ""
            within = spread(ratios(samples, "alias", "native", key))
            print_row(
                title, f"{1e3 * theirs:.2f}", f"{1e3 * mine:.2f}", f"{ratio:.3f}", within, verdict
            )
            if options.instructions or (is_judged and abs(ratio - 1) < TOO_CLOSE_TO_TIME):
                to_count.append(name)
    if to_count and shutil.which("valgrind"):
        instructions.print_table(to_count, "cuda")
    return targets.finish()


if __name__ == "__main__":
    sys.exit(main())
