"""Count a step's instructions with valgrind, where a difference is too small to time."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from contenders import start
from tables import print_row
from workloads import WORKLOADS

WARM_UP_STEPS, STEPS = 40, 10


def count(who: str, names: Sequence[str], device: str, with_server: bool) -> dict[str, list[float]]:
    """Return the millions in one step of each workload: the client's, then the session's."""
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
        valgrind.append(f"--callgrind-out-file={folder}/%p")
        # Only then can a forked session be controlled. Programs that it executes run freely.
        valgrind += ["--trace-children=yes", "--trace-children-skip=*"]
        under = {"client": valgrind, "server": valgrind if with_server else []}
        with start(who, sys.executable, device, under=under) as contender:
            found = {}
            for name in names:
                contender.ask("build", name)
                contender.ask("sample", WARM_UP_STEPS)
                processes = contender.processes()[: 2 if with_server else 1]
                _control(processes, "--instr=on")
                contender.ask("sample", STEPS)
                _control(processes, "--dump")
                _control(processes, "--instr=off")
                found[name] = [_take_total(Path(folder), pid) / STEPS / 1e6 for pid in processes]
            return found


def _control(processes: Sequence[int], option: str) -> None:
    subprocess.run(
        ["callgrind_control", option, *map(str, processes)], capture_output=True, check=True
    )


def _take_total(folder: Path, process: int) -> int:
    [dump] = folder.glob(f"{process}.*")
    total = int(re.findall(r"(?m)^totals: (\d+)", dump.read_text())[0])
    dump.unlink()
    return total


def print_table(names: Sequence[str], device: str) -> None:
    native, ours = count("native", names, device, False), count("alias", names, device, True)
    print_row("Millions of instructions in a step", "Native", "Client", "Server", is_head=True)
    for name in names:
        print_row(WORKLOADS[name].title, *(f"{n:.2f}" for n in (*native[name], *ours[name])))
