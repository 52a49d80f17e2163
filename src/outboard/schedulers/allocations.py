"""What a scheduler has given this job, by its variables and files."""

import contextlib
import itertools
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import webencodings

from outboard.errors import BadSetting
from outboard.process import children

MAX_HOSTS = 100_000
MAX_LIST_BYTES = 16 << 20
_COMMAND_SECONDS = 20
_LAST_SLURM_STEP = 0xFFFFFFF0  # Higher numbers stand for a batch script, or an interactive shell.
_JOB_IDS = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID", "flux": "FLUX_JOB_ID"}


@dataclass(frozen=True)
class Allocation:
    scheduler: str | None = None
    hosts: tuple[str, ...] = ()  # Distinct, in order. Empty if unknown.
    tasks: int = 0


def job_id(variables: Mapping[str, str]) -> str:
    return next((variables[name] for name in _JOB_IDS.values() if variables.get(name)), "")


def _hosts_in(text: str) -> Iterator[str]:
    """Read Slurm's form, such as a[08-10,15],b[1-2]n[3-4]."""
    if len(text) > MAX_LIST_BYTES or re.search(
        r"[\[\]]", re.sub(r"\[\d{1,9}(?:[-,]\d{1,9})*+\]", "", text)
    ):
        raise BadSetting(f"{text[:80]!r} is not a list of hosts.", "Set MASTER_ADDR yourself.")
    for group in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", group)
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    spans = (span.split("-") for span in ranges.split(","))
    every = (
        str(n).zfill(len(span[0])) for span in spans for n in range(int(span[0]), int(span[-1]) + 1)
    )
    return list(itertools.islice(every, MAX_HOSTS + 1))


def expand_hosts(text: str) -> tuple[str, ...]:
    hosts = tuple(itertools.islice(_hosts_in(text), MAX_HOSTS + 1))
    if len(hosts) > MAX_HOSTS:
        raise BadSetting(f"{text[:80]!r} is over {MAX_HOSTS:,} hosts.", "Correct it.")
    return hosts


def expand_counts(text: str) -> list[int]:
    """Read Slurm's form, such as 2(x3),1."""
    pairs = re.findall(r"(\d{1,7})(?:\(x(\d{1,7})\))?", text[:MAX_LIST_BYTES])
    every = (int(count) for count, times in pairs for _ in range(int(times or 1)))
    return list(itertools.islice(every, MAX_HOSTS))


def _lines_of(path: str | None) -> list[str]:
    """Old PBS makes its node file only on the first node."""
    with contextlib.suppress(OSError), open(path or "", "rb") as file:
        return str(webencodings.decode(file.read(MAX_LIST_BYTES), "utf-8")[0]).split()
    return []


def _output_of(*command: str) -> str:
    return children.run_one(command, _COMMAND_SECONDS, splits_output=True).output


def find_allocation(variables: Mapping[str, str]) -> Allocation:
    if variables.get("FLUX_JOB_ID"):  # Flux often runs inside another scheduler's job.
        return Allocation("flux", expand_hosts(_output_of("flux", "hostlist", "local").strip()))
    if (
        listed := variables.get("SLURM_JOB_NODELIST")
        or variables.get("SLURM_NODELIST")
        or variables.get("SLURM_STEP_NODELIST")
    ):
        return Allocation(
            "slurm", expand_hosts(listed), sum(expand_counts(variables.get("SLURM_NTASKS", "")))
        )
    if variables.get("PBS_NODEFILE") or variables.get("PBS_JOBID"):
        lines = _lines_of(variables.get("PBS_NODEFILE"))
        return Allocation("pbs", tuple(dict.fromkeys(lines)), len(lines))
    if variables.get("LSB_DJOB_RANKFILE"):
        lines = _lines_of(variables["LSB_DJOB_RANKFILE"])
        if variables.keys() & {"JSM_NAMESPACE_RANK", "CSM_ALLOCATION_ID"}:
            del lines[:1]  # With jsrun, this node only launches.
        return Allocation("lsf", tuple(dict.fromkeys(lines)), len(lines))
    return Allocation("slurm" if variables.get("SLURM_JOB_ID") else None)


def address_of(host: str, job: Allocation) -> str:
    """Slurm's names for its nodes need not be names of hosts."""
    if job.scheduler == "slurm":
        try:
            socket.getaddrinfo(host, None)
        except (OSError, UnicodeError):
            if found := re.search(r"NodeAddr=(\S+)", _output_of("scontrol", "show", "node", host)):
                return found[1]
    return host


def is_in_step(variables: Mapping[str, str]) -> bool:
    """Whether srun started this process, and not sbatch or salloc."""
    step = variables.get("SLURM_STEP_ID", variables.get("SLURM_STEPID", ""))
    return bool(re.fullmatch(r"[0-9]{1,10}", step)) and int(step) <= _LAST_SLURM_STEP
