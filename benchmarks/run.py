"""Time each workload natively, on outboard and on the peer, side by side. Print Markdown tables.

The contenders take turns, round after round, so that a noisy moment falls on all of them. A ratio
is taken within each round. The exit code is 1 if a target is missed or a result differs.
"""

import argparse
import contextlib
import importlib.util
import math
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

import bare_socket
import instructions
import links
from contenders import PEER, Contender, WorkloadFailed, start
from tables import Samples, Targets, column, print_row, ratios, spread
from worker import TRANSFER_BYTES
from workloads import WORKLOADS, Workload

TOLERANCE = 1e-3  # Some of CUDA's kernels add in an order that changes from run to run.
PEER_TARGET = 10
PEER_TRANSFER_ROUNDS = 2  # Each takes it about 20 s.
TRANSFER_TARGET = 0.5
ALIAS_TARGET = 1.02
ALIAS_WORKLOADS = ("tiny-gpt", "decoding")
MEMORY_STEPS = 2000
SETTLE_SECONDS = 4  # The client keeps its upload buffers for a moment, for the next batch.
MEMORY_ALLOWANCE_BYTES = 8 << 20  # What an allocator may wander by.


class Benchmark(Targets):
    def __init__(self, contenders: list[Contender], options: argparse.Namespace) -> None:
        super().__init__()
        self.contenders, self.options = contenders, options

    def measure(self, name: str, workload: Workload) -> Samples:
        steps, results = {}, {}
        for contender in self.contenders[: None if workload.with_peer else 2]:
            try:
                results[contender] = contender.ask("build", name)
                once = contender.ask("sample", 1)["seconds"]
                steps[contender] = workload.steps or math.ceil(self.options.seconds / once)
            except WorkloadFailed as error:
                if contender.name != PEER:
                    raise
                print(f"{PEER} cannot run {name}: {error}", file=sys.stderr)
        native, ours = (results[contender] for contender in self.contenders[:2])
        if not math.isclose(native, ours, rel_tol=TOLERANCE):
            self.problems.append(f"{name} gave {ours} on outboard, and {native} natively.")
        samples: Samples = {contender.name: [] for contender in steps}
        for _ in range(self.options.rounds):
            for contender, count in steps.items():
                if workload.steps is None and contender.name != PEER:
                    contender.ask("sample", 1)  # An idle server has given its memory back.
                before = contender.server_cpu_seconds()
                sample = contender.ask("sample", count)
                sample["server_cpu"] = (contender.server_cpu_seconds() - before) / count
                samples[contender.name].append(sample)
        return samples

    def steps(self, names: Sequence[str]) -> None:
        head = ("Native, ms", "Outboard, ms", "Outboard ÷ native", f"{PEER} ÷ outboard", "Target")
        print_row("Step", *head, is_head=True)
        measured = {}
        for name in names:
            workload = WORKLOADS[name]
            if not importlib.util.find_spec(workload.needs_module):
                print_row(workload.title, *[""] * 4, f"skipped: no {workload.needs_module}")
                continue
            try:
                measured[name] = self.row(name, workload)
            except WorkloadFailed as error:
                self.fail_row(workload.title, error, len(head))
        self.costs(measured)

    def row(self, name: str, workload: Workload) -> Samples:
        samples = self.measure(name, workload)
        ratio = ratios(samples, "outboard", "native")
        lead = ratios(samples, PEER, "outboard") if PEER in samples else []
        on_cpu = self.options.device == "cpu"
        verdicts = []
        if target := workload.cpu_target if on_cpu else workload.gpu_target:
            is_met = statistics.median(ratio) <= target
            verdicts.append(self.judge(name, f"≤ {target:.2f}", is_met))
            if on_cpu and lead:
                is_met = statistics.median(lead) >= PEER_TARGET
                verdicts.append(self.judge(name, f"≥ {PEER_TARGET}", is_met))
        if workload.memory_target and not on_cpu:
            native, ours = (who.ask("peak_bytes") for who in self.contenders[:2])
            target_text = f"peak memory {ours / native:.2f}, ≤ {workload.memory_target}"
            verdicts.append(self.judge(name, target_text, ours <= native * workload.memory_target))
        times = (spread(column(samples, who), 1e3) for who in ("native", "outboard"))
        lead_text = spread(lead) if lead else "n/a"
        print_row(workload.title, *times, spread(ratio), lead_text, "; ".join(verdicts))
        return samples

    def costs(self, measured: dict[str, Samples]) -> None:
        head = ("Messages", "Waits", "Plan misses", "Bytes per message")
        # CUDA spins while it waits, so on a GPU these would hold the kernels' time. See host.py.
        sides = (
            {
                "Native": ("native", "cpu"),
                "Client": ("outboard", "cpu"),
                "Server": ("outboard", "server_cpu"),
            }
            if self.options.device == "cpu"
            else {}
        )
        cpu = (f"{side} CPU, µs per message" for side in sides)
        print_row("Step", *head, *cpu, is_head=True)
        for name, samples in measured.items():
            keys = ("messages", "waits", "plan_misses", "bytes_out")
            *counts, sent = (statistics.median(column(samples, "outboard", key)) for key in keys)
            costs = (
                spread(column(samples, who, key), 1e6 / counts[0]) for who, key in sides.values()
            )
            rounded = (f"{count:.0f}" for count in counts)
            print_row(WORKLOADS[name].title, *rounded, f"{sent / counts[0]:.1f}", *costs)

    def alias(self) -> None:
        """The alias is all on the client, and 2% is too little to time."""
        if not shutil.which("valgrind"):
            print("\nThe alias's cost is skipped: counting instructions needs valgrind.")
            return
        plain, aliased = (
            instructions.count(who, ALIAS_WORKLOADS, self.options.device, with_server=False)
            for who in ("outboard", "alias")
        )
        head = ("`rgpu`", "`cuda` under the alias", "Ratio", "Target")
        print_row("Millions of the client's instructions in a step", *head, is_head=True)
        for name in ALIAS_WORKLOADS:
            [before], [after] = plain[name], aliased[name]
            verdict = self.judge(
                f"{name} under the alias", f"≤ {ALIAS_TARGET}", after <= before * ALIAS_TARGET
            )
            print_row(
                WORKLOADS[name].title,
                f"{before:.2f}",
                f"{after:.2f}",
                f"{after / before:.3f}",
                verdict,
            )

    def transfers(self) -> None:
        remote = self.contenders[1:]
        samples: Samples = {"bare": [], **{contender.name: [] for contender in remote}}
        for number in range(self.options.rounds):
            samples["bare"].append(bare_socket.transfer(TRANSFER_BYTES))
            for contender in remote if number < PEER_TRANSFER_ROUNDS else remote[:1]:
                # A virtual machine gives idle pages back to its host, and touching them again
                # costs more than the transfer. The bare socket's buffers are touched before too.
                contender.ask("transfer")
                samples[contender.name].append(contender.ask("transfer"))
        head = ("Bare socket, GB/s", "Outboard, GB/s", f"{PEER}, GB/s", "Outboard ÷ bare", "Target")
        print_row("256 MB", *head, is_head=True)
        for way in ("upload", "download"):
            speeds = (
                spread([TRANSFER_BYTES / s for s in column(samples, who, way)], 1e-9)
                if who in samples
                else "n/a"
                for who in ("bare", "outboard", PEER)
            )
            ratio = ratios(samples, "bare", "outboard", way)
            is_met = statistics.median(ratio) >= TRANSFER_TARGET
            verdict = self.judge(way, f"≥ {TRANSFER_TARGET}", is_met)
            print_row(way.capitalize(), *speeds, spread(ratio), verdict)

    def memory(self) -> None:
        """Use fresh clients: what earlier workloads freed would hide any growth."""
        print_row("Training", "Native, MB", "Outboard's client, MB", "Target", is_head=True)
        stages = (
            ("Tiny GPT (0.2M parameters), 300 steps", "tiny-gpt", 300),
            (f"{MEMORY_STEPS:,} more steps", None, MEMORY_STEPS),
            ("Then a GPT of 10.8M parameters", "fused-small", 10),
        )
        with (
            start("native", sys.executable, self.options.device) as native,
            start("outboard", sys.executable, self.options.device) as ours,
        ):
            limit = 0
            for title, name, steps in stages:
                for contender in (native, ours):
                    if name:
                        contender.ask("build", name)
                    contender.ask("sample", steps)
                time.sleep(SETTLE_SECONDS)
                verdict = ""
                if limit:
                    verdict = self.judge(title, "no growth", ours.client_bytes() <= limit)
                limit = limit or ours.client_bytes() + MEMORY_ALLOWANCE_BYTES
                sizes = (f"{who.client_bytes() / 2**20:.0f}" for who in (native, ours))
                print_row(title, *sizes, verdict)


def main() -> int:
    choices = [*WORKLOADS, "alias", "transfers", "memory", "link", "start-up"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda, cuda:N or cpu; the default is cuda if there is one")
    parser.add_argument("--peer-python", help=f"the Python of an environment that has {PEER}")
    parser.add_argument("--only", nargs="+", choices=choices, metavar="NAME", help=str(choices))
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of one sample")
    parser.add_argument("--chart", metavar="FILE.svg", help="where to draw the link's figures")
    options = parser.parse_args()
    probe = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    options.device = options.device or ("cpu" if subprocess.call(probe) else "cuda")
    heavy = [
        name
        for name, w in WORKLOADS.items()
        if (w.is_heavy or w.needs_cuda) and options.device == "cpu"
    ]
    chosen = options.only or [name for name in choices if name not in heavy]

    print(f"Device {options.device}. Median (lowest–highest) of {options.rounds} rounds.")
    pythons = {"native": sys.executable, "outboard": sys.executable, PEER: options.peer_python}
    with contextlib.ExitStack() as stack:
        contenders = [
            stack.enter_context(start(name, python, options.device))
            for name, python in pythons.items()
            if python
        ]
        benchmark = Benchmark(contenders, options)
        if names := [name for name in chosen if name in WORKLOADS]:
            benchmark.steps(names)
        if "transfers" in chosen:
            benchmark.transfers()
    if "alias" in chosen:
        benchmark.alias()
    if "memory" in chosen:
        benchmark.memory()
    if "link" in chosen:
        links.training(benchmark, options)
    if "start-up" in chosen:
        links.start_up(benchmark, options)
    return benchmark.finish()


if __name__ == "__main__":
    sys.exit(main())
