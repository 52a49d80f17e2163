"""Training over a slow link, and the time that `outboard run --host` takes to start."""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import PEER, start
from tables import Samples, Targets, column, print_row, spread
from workloads import STEPS_PER_READ, WORKLOADS

ROUND_TRIPS_MS = (0, 10, 50, 100)  # At 0, the bandwidth is unlimited too.
BYTES_PER_SECOND = 100e6 / 8
JUDGED_MS, DELAY_TARGET, BYTES_TARGET, START_UP_TARGET_SECONDS = 50, 1.05, 16, 2
# A sample ends with one wait, which must be a small part of it.
STEPS = {"native": 100, "outboard": 16 * STEPS_PER_READ, PEER: STEPS_PER_READ}
MAX_ROUNDS, PEER_ROUNDS = 5, 1  # A sample takes outboard 4 s, and the peer 10.
PROJECT_FILES = 10_000
NAMES = ("tiny-gpt", "tiny-gpt-batches")


def training(targets: Targets, options: argparse.Namespace) -> None:
    pythons = {"native": sys.executable, "outboard": sys.executable, PEER: options.peer_python}
    measured: dict[str, Samples] = {name: {} for name in NAMES}
    with contextlib.ExitStack() as stack:
        contenders = [
            stack.enter_context(start(who, python, options.device, relayed=who != "native"))
            for who, python in pythons.items()
            if python
        ]
        for name, samples in measured.items():
            for contender in contenders:
                contender.ask("build", name)
            # The judged pair gets more rounds: a machine's speed wanders by more than its target.
            for number in range(3 * options.rounds if name == NAMES[0] else MAX_ROUNDS):
                delays = ROUND_TRIPS_MS if number < MAX_ROUNDS else (0, JUDGED_MS)
                for contender in contenders[: None if number < PEER_ROUNDS else 2]:
                    who, order = contender.name, -1 if number % 2 else 1
                    for ms in (0,) if who == "native" else delays[::order]:
                        if who != "native":
                            contender.set_link(ms / 1000, BYTES_PER_SECOND if ms else math.inf)
                        sample = contender.ask("sample", STEPS[who])
                        samples.setdefault(f"{who} {ms}", []).append(sample)
    _print(measured, targets)
    if options.chart:
        _draw(measured, options.chart, options.device)


def _print(measured: dict[str, Samples], targets: Targets) -> None:
    head = ("Outboard, ms", "÷ no delay", f"{PEER}, ms", f"Waits in {STEPS_PER_READ} steps")
    print_row(
        "Step", "Round trip, ms", *head, "Bytes per message, batch included", "Target", is_head=True
    )
    for name, samples in measured.items():
        for ms in ROUND_TRIPS_MS:
            ours, theirs = f"outboard {ms}", f"{PEER} {ms}"
            ratio = [
                a / b
                for a, b in zip(column(samples, ours), column(samples, "outboard 0"), strict=False)
            ]
            waits = round(STEPS_PER_READ * max(column(samples, ours, "waits")), 2)
            sent = statistics.median(s["bytes_out"] / s["messages"] for s in samples[ours])
            checks = {f"≤ {BYTES_TARGET} bytes": sent <= BYTES_TARGET}
            if name == NAMES[0]:
                checks[f"≤ {DELAY_TARGET}"] = statistics.median(ratio) <= DELAY_TARGET
            else:
                checks["1 wait"] = waits == 1
            verdicts = [targets.judge(name, *check) for check in checks.items() if ms == JUDGED_MS]
            times = spread(column(samples, ours), 1e3), spread(ratio) if ms else ""
            peer = f"{1e3 * _median(samples, theirs):.0f}" if theirs in samples else "n/a"
            counts = f"{waits:g}", f"{sent:.1f}"
            print_row(WORKLOADS[name].title, ms, *times, peer, *counts, "; ".join(verdicts))


def _median(samples: Samples, key: str) -> float:
    return statistics.median(column(samples, key))


def _draw(measured: dict[str, Samples], file: str, device: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    reads = ("no reads", f"new batches, a read every {STEPS_PER_READ} steps")
    for who, colour in ((PEER, "#c2570c"), ("outboard", "#1d63c4")):
        for samples, style, label in zip(measured.values(), ("o-", "s--"), reads, strict=True):
            if f"{who} 0" in samples:
                times = [1e3 * _median(samples, f"{who} {ms}") for ms in ROUND_TRIPS_MS]
                axes.plot(ROUND_TRIPS_MS, times, style, color=colour, label=f"{who}: {label}")
    native = 1e3 * _median(measured[NAMES[0]], "native 0")
    axes.axhline(native, color="#666666", linestyle=":", label="native, on the server's device")
    axes.set_title(f"A training step of a tiny GPT, at 100 Mbit/s (server device: {device})")
    axes.set(xlabel="Round trip, ms", ylabel="ms per step (lower is better)", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=native / 2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", frameon=False)
    figure.savefig(file, metadata={"Date": None})


def start_up(targets: Targets, options: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import sshd

    if not sshd.SSHD:
        print("\nStart-up is not measured: there is no sshd here.")
        return
    with tempfile.TemporaryDirectory() as folder, sshd.hosting(Path(folder)) as host:
        done = host.deploy("--device", options.device, "--remote-python", sys.executable)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        script = Path(folder, "first.py")
        script.write_text("print(flush=True)")
        bare = ["ssh", "-p", *host.flags()[1:], "127.0.0.1", "true"]
        project = _make_project(Path(folder, "project"))
        on_host = host.run_command("--on-host", "first.py")
        variables = os.environ | {"XDG_DATA_HOME": folder}
        rows: dict[str, list[tuple[float, float]]] = {"--host": [], "--on-host": []}
        for number in range(-1, options.rounds):  # The first sends the whole project.
            (project / "first.py").write_text(f"print({number}, flush=True)")
            for name, command in zip(rows, (host.run_command(script), on_host), strict=True):
                pair = _seconds_to_a_line(bare), _seconds_to_a_line(command, project, variables)
                rows[name] += [pair] if number >= 0 else []
    head = ("`outboard run`", "`ssh HOST true`, s", "To the script's first line, s")
    print_row(*head, "Difference, s", "Target", is_head=True)
    for name, pairs in rows.items():
        extra = [ours - bare for bare, ours in pairs]
        is_met = statistics.median(extra) < START_UP_TARGET_SECONDS
        verdict = targets.judge(f"start-up, {name}", f"< {START_UP_TARGET_SECONDS}", is_met)
        print_row(f"`{name}`", *map(spread, zip(*pairs, strict=True)), spread(extra), verdict)


def _make_project(root: Path) -> Path:
    for number in range(PROJECT_FILES):
        (file := root / f"package{number % 100}/module{number}.py").parent.mkdir(0o700, True, True)
        file.write_text(f"VALUE = {number}\n" * 100)
    for words in (["init", "--quiet"], ["add", "."]):
        subprocess.run(["git", *words], cwd=root, check=True)
    return root


def _seconds_to_a_line(
    command: list[str], folder: Path | None = None, variables: dict[str, str] | None = None
) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
    if process.returncode != 0:
        raise SystemExit(f"This failed: {command}")
    return seconds
