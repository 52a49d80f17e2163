"""Time the demo on a CPU server, alone and while other programs keep half of the cores busy."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import print_row, spread

ROUNDS, STEPS = 5, 150
DEMO = Path(__file__).parent.parent / "examples/train_gpt.py"


def demo_seconds(busy_cores: int) -> float:
    run = [sys.executable, "-m", "outboard", "run", "--local", "--device", "cpu"]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for _ in range(busy_cores):
            spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(spinning)
            stack.callback(spinning.kill)
        started = time.perf_counter()
        command = [*run, str(DEMO), "--steps", str(STEPS)]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - started


def main() -> None:
    half = max((os.cpu_count() or 2) // 2, 1)
    demo_seconds(0)  # It may have to build the core.
    alone, busy = zip(*((demo_seconds(0), demo_seconds(half)) for _ in range(ROUNDS)), strict=True)
    print_row("Alone, s", f"With {half} of the cores busy, s", "Ratio", is_head=True)
    print_row(
        spread(alone), spread(busy), spread([b / a for a, b in zip(alone, busy, strict=True)])
    )


if __name__ == "__main__":
    main()
