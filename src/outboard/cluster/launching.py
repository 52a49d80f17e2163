"""Build the command that starts a script on every GPU of this machine, or of this job."""

import os
import re
import secrets
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outboard import settings
from outboard.cluster.rendezvous import master
from outboard.errors import BadSetting, SchedulerFailed
from outboard.gpus import allocation, survey
from outboard.process import children
from outboard.schedulers import allocations, sites

_VERSION_SECONDS = 10
# Open MPI gives ranks on other nodes only the variables that it is told to.
_FORWARDED = re.compile(
    r"(NCCL|GLOO|FI|TORCH|PYTORCH|HF|OUTBOARD|OMP)_|(PATH|LD_LIBRARY_PATH|PYTHONPATH|MASTER_PORT)$"
)
# A colon starts another program. Open MPI takes its settings anywhere, and Flux fills in `{{id}}`.
_OF_LAUNCHERS = re.compile(r"\A(:|--|--?[a-z]*mca|--?(am|tune|app)|)\Z|{{")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]
    notes: list[str]


def plan(
    program: Sequence[str], nodes: int | None, per_node: int | None, variables: Mapping[str, str]
) -> Launch:
    job, site = allocations.find_allocation(variables), sites.find_site(variables)
    nodes = nodes or len(job.hosts) or 1
    if nodes > max(len(job.hosts), 1):
        has = (
            f"This job has {len(job.hosts)}" if job.scheduler else "This shell is not inside a job"
        )
        raise BadSetting(
            f"--nodes is {nodes}. {has}.",
            f"`outboard job new --nodes {nodes} SCRIPT` writes a job that has them. With no "
            "scheduler, run torchrun on each machine.",
        )
    is_away = job.scheduler == "slurm" and "SLURMD_NODENAME" not in variables  # As under salloc.
    gpus = _count_gpus(variables, is_away)
    per_node = per_node or gpus or max(job.tasks // max(len(job.hosts), 1), 1)
    if gpus and per_node > gpus:
        raise BadSetting(
            f"That is {per_node} ranks on this node, but only {gpus} GPU(s) are visible.",
            "Lower --gpus-per-node.",
        )
    notes = [] if gpus or is_away else ["No GPU is visible here, so the ranks run on the CPU."]
    if nodes == 1 and not is_away:
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={per_node}",
        ]
        is_script = program[0].endswith(".py")
        # torchrun reads its own options anywhere before `--`, and fills in each `$`.
        filled = [word.replace("$", "$$") for word in program]
        words = ["--", *filled] if is_script else ["--no-python", "--", program[0], *filled[1:]]
        return Launch([*torchrun, *words], {}, notes)
    exported = {settings.RUN_ID.name: secrets.token_hex(8), "WORLD_SIZE": str(nodes * per_node)}
    if job.hosts:
        exported["MASTER_ADDR"] = variables.get("MASTER_ADDR") or master.first_host(
            job.hosts[0], job, site
        )
    if job.scheduler == "slurm":
        start = _srun(job, nodes, per_node, variables)
    elif job.scheduler == "flux":
        start = ["flux", "run", f"--nodes={nodes}", f"--tasks-per-node={per_node}"]
    else:
        names = [*exported, *filter(_FORWARDED.match, variables)]
        start = _mpiexec(job.hosts[:nodes], per_node, names, variables, notes)
    if site and site.scheduler == job.scheduler:
        cores = str(max((site.cores_per_node or 0) // per_node, 1))
        start += [flag.replace("{cores}", cores) for flag in site.launcher_flags]
    python = [sys.executable] if program[0].endswith(".py") else []
    return Launch([*start, *_shielded([*python, *program])], exported, notes)


def _shielded(command: list[str]) -> list[str]:
    """Hide from a launcher the words that it would take for its own, by making them all one."""
    if not any(map(_OF_LAUNCHERS.search, command)):
        return command
    return ["/bin/sh", "-c", "exec " + shlex.join(command).replace("{", "{''")]


def _count_gpus(variables: Mapping[str, str], is_away: bool) -> int:
    for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"):
        if found := re.fullmatch(r"(?:[\w.-]+:)?([0-9]{1,4})", variables.get(name, "")):
            return int(found[1])
    return (
        0
        if is_away
        else len(allocation.named_by(variables.get(allocation.MASK), survey.read().gpus))
    )


def _srun(
    job: allocations.Allocation, nodes: int, per_node: int, variables: Mapping[str, str]
) -> list[str]:
    command = [
        "srun",
        f"--nodes={nodes}",
        f"--ntasks={nodes * per_node}",
        f"--ntasks-per-node={per_node}",
        "--kill-on-bad-exit=1",
    ]
    if nodes < len(job.hosts):
        command.append(f"--nodelist={','.join(job.hosts[:nodes])}")
    # srun does not inherit this from sbatch in every version, and it was meant for the job's tasks.
    if cores := sum(allocations.expand_counts(variables.get("SLURM_CPUS_PER_TASK", ""))):
        tasks = max(job.tasks // max(len(job.hosts), 1), 1)
        command.append(f"--cpus-per-task={max(cores * tasks // per_node, 1)}")
    return command


def _mpiexec(
    hosts: Sequence[str],
    per_node: int,
    names: list[str],
    variables: Mapping[str, str],
    notes: list[str],
) -> list[str]:
    folders = variables.get("PATH", "").split(os.pathsep)
    found = list(filter(None, (shutil.which("mpiexec", path=folder) for folder in folders)))
    if not found:
        raise SchedulerFailed("There is no mpiexec on PATH.", "Load the site's MPI module first.")
    path, conda = found[0], variables.get("CONDA_PREFIX")
    if conda and Path(path).is_relative_to(conda) and len(set(map(os.path.realpath, found))) > 1:
        notes.append(
            f"Warning: conda's {path} hides the site's {found[-1]}, and may not reach other nodes."
        )
    said = children.run_one([path, "--version"], _VERSION_SECONDS).output
    start, listed = [path, "-n", str(len(hosts) * per_node)], ",".join(hosts)
    if re.search("Open ?MPI|OpenRTE|PRRTE", said):
        slots = ",".join(f"{host}:{per_node}" for host in hosts)
        return [
            *start,
            "--host",
            slots,
            "--bind-to",
            "none",
            *(word for name in names for word in ("-x", name)),
        ]
    if "pals" in os.path.realpath(path).lower() or re.search(
        r"(?i)pals|mpiexec version [\d.]+ revision", said
    ):
        return [*start, "--ppn", str(per_node)]  # PALS takes the job's nodes in order.
    return [*start, "-ppn", str(per_node), "-hosts", listed]


def exit_code_of(launch: Launch, code: int, last_output: str) -> int:
    """torchrun exits with 1 whatever its rank did, and only prints the rank's own code."""
    found = re.findall(r"Root Cause [\s\S]*?exitcode *: (-?[0-9]{1,3}) ", last_output)
    if code != 1 or not found or "torch.distributed.run" not in launch.command[:3]:
        return code
    return int(found[-1]) if int(found[-1]) > 0 else 128 - int(found[-1])
