"""How soon a program starts under `outboard run --scheduler slurm`, and how fast its link is."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from tables import Targets, print_row, spread

TARGET_SECONDS = 5
TRANSFER = """
import time, torch
x = torch.rand(1 << 24)
x[:9].cuda().sum().item()
times = [time.perf_counter()]
y = x.cuda()
for step in (torch.cuda.synchronize, y.cpu, lambda: [y[n].neg().item() for n in range(100)]):
    step()
    times.append(time.perf_counter())
up, down, waits = (b - a for a, b in zip(times, times[1:]))
print(x.nbytes / up / 1e6, x.nbytes / down / 1e6, 10 * waits)
"""


def _seconds_to_a_line(command: list[str], variables: dict[str, str]) -> float:
    started = time.monotonic()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=variables, **pipes) as program:
        assert program.stdout.readline() == b"ready\n"
        return time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, targets = parser.parse_args().rounds, Targets()
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from login_host import hosting_a_cluster

    import rig

    with tempfile.TemporaryDirectory() as folder, hosting_a_cluster(Path(folder)) as site:
        site.use(Path(folder))
        variables = rig.environment(**site.variables, **site.slurm.variables)
        imported = [sys.executable, "-c", "import torch; print('ready')"]
        bare = [*site.slurm.node.enter, "srun", "--gpus=1", *imported]
        commands = {
            "The device, to the program's first line": ("--", "echo", "ready"),
            "The device, until torch is imported here": ("--", *imported),
            "`--on-host`, until torch is imported there": ("--on-host", "--", *imported),
        }
        pairs: dict[str, list[tuple[float, float]]] = {title: [] for title in commands}
        for _ in range(rounds + 1):  # The first sends outboard's code.
            for title, words in commands.items():
                both = (bare, site.command(*words))
                theirs, ours = (_seconds_to_a_line(command, variables) for command in both)
                pairs[title].append((theirs, ours))
        transfer = site.command("--", sys.executable, "-c", TRANSFER)
        speeds = [list(map(float, site.run(transfer).stdout.split())) for _ in range(3)]
    head = ("`srun` and `import torch`, s", "Outboard, s", "Difference, s", "Target")
    print_row("Start", *head, is_head=True)
    for title, (_, *timed) in pairs.items():
        extra = [ours - theirs for theirs, ours in timed]
        is_met = statistics.median(extra) < TARGET_SECONDS
        verdict = targets.judge(title, f"< {TARGET_SECONDS}", is_met)
        print_row(title, *map(spread, zip(*timed, strict=True)), spread(extra), verdict)
    print_row("Through srun", "Upload, MB/s", "Download, MB/s", "A wait, ms", is_head=True)
    print_row("64 MB", *map(spread, zip(*speeds, strict=True)))
    return targets.finish()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pytest.skip.Exception as lack:
        print(f"A start on a cluster is not measured: it {lack}.")
