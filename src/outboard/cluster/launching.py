"""Build the command that starts a script on every GPU of this machine, or of this job."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from outboard import settings
from outboard.cluster import steps
from outboard.cluster.rendezvous import master
from outboard.errors import BadSetting, SchedulerFailed
from outboard.gpus import allocation, survey
from outboard.leases.withheld import withheld
from outboard.process import children
from outboard.schedulers import allocations, sites

_VERSION_SECONDS = 10
_TORCHRUN = "torch.distributed.run"
# Open MPI gives ranks on other nodes only the variables that it is told to.
_FORWARDED = re.compile(
    r"(NCCL|GLOO|FI|TORCH|PYTORCH|HF|OUTBOARD|OMP)_|(PATH|LD_LIBRARY_PATH|PYTHONPATH|MASTER_PORT)$"
)
_OF_WATCH = (settings.WATCH_FOLDER.name, settings.WATCH_RANKS.name, "PYTHONPATH")
# A colon starts another program. Open MPI takes its settings anywhere, and Flux fills in `{{id}}`.
_OF_LAUNCHERS = re.compile(r"\A(:|--|--?[a-z]*mca|--?(am|tune|app)|)\Z|{{")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]
    notes: list[str]
    has_torchrun: bool = False
    is_local: bool = False  # The ranks are the command's own children.


def plan(
    program: Sequence[str],
    nodes: int | None,
    per_node: int | None,
    variables: Mapping[str, str],
    is_warned: bool = False,
) -> Launch:
    """If the job `is_warned` of its end, a process with no handler for that must live on."""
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
    held = steps.held_by(job, nodes, variables) if job.scheduler == "slurm" else None
    is_alone = nodes == 1 and not is_away
    gpus = held.gpus if held and held.gpus and not is_alone else []
    notes: list[str] = []
    unleased = _avoiding_leases(variables, notes) if not job.scheduler else {}
    gpus = gpus or [_count_gpus({**variables, **unleased}, is_away)] * nodes
    ranks = [per_node or count or max(job.tasks // max(len(job.hosts), 1), 1) for count in gpus]
    if 0 < min(gpus) < (per_node or 0):
        raise BadSetting(
            f"That is {per_node} ranks on a node, but only {min(gpus)} GPU(s) are visible.",
            "Lower --gpus-per-node.",
        )
    notes += (
        [] if any(gpus) or is_away else ["No GPU is visible here, so the ranks run on the CPU."]
    )
    if is_alone and not (held and steps.is_batch_script(variables)):
        return Launch(
            _torchrun(program, ranks[0]), unleased, notes, has_torchrun=True, is_local=True
        )
    if is_alone and held:  # Slurm's signals go to a job's steps, so it must have one.
        start = steps.srun(held, [1], variables, notes)
        return Launch([*start, *_rank(_torchrun(program, ranks[0]), True)], {}, notes, True)
    exported = {settings.RUN_ID.name: secrets.token_hex(8), "WORLD_SIZE": str(sum(ranks))}
    if job.hosts:
        exported["MASTER_ADDR"] = variables.get("MASTER_ADDR") or master.first_host(
            job.hosts[0], job, site
        )
    own_mask = ""
    if held:
        start = steps.srun(held, ranks, variables, notes)
    elif job.scheduler == "flux":
        start = ["flux", "run", f"--nodes={nodes}", f"--tasks-per-node={ranks[0]}"]
    else:
        names = [*exported, *filter(_FORWARDED.match, variables)]
        names += [name for name in _OF_WATCH if name not in names]
        start = _mpiexec(job.hosts[:nodes], ranks[0], names, variables, notes)
        # PBS names this node's GPUs by UUID, and mpiexec would copy that to the other nodes.
        if re.search("GPU-|MIG-", mask := variables.get(allocation.MASK, "")):
            own_mask, start = mask, ["env", "-u", allocation.MASK, *start]
    if site and site.scheduler == job.scheduler:
        cores = str(max((site.cores_per_node or 0) // max(ranks), 1))
        start += [flag.replace("{cores}", cores) for flag in site.launcher_flags]
    python = [sys.executable] if program[0].endswith(".py") else []
    return Launch([*start, *_rank([*python, *program], is_warned, own_mask)], exported, notes)


def _count_gpus(variables: Mapping[str, str], is_away: bool) -> int:
    for name in ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"):
        if found := re.fullmatch(r"(?:[\w.-]+:)?([0-9]{1,4})", variables.get(name, "")):
            return int(found[1])
    mask = variables.get(allocation.MASK)
    return 0 if is_away else len(allocation.named_by(mask, survey.read().gpus))


def _avoiding_leases(variables: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    """Return the mask that leaves out leased and drained GPUs, if any would be used."""
    if not (taken := withheld(notes.append)):
        return {}
    shown = allocation.named_by(variables.get(allocation.MASK), survey.read().gpus)
    passed = [f"GPU {gpu.index} is {taken[gpu.uuid]}." for gpu in shown if gpu.uuid in taken]
    if passed and len(passed) == len(shown):
        raise BadSetting(
            " ".join(passed), "Queue with `outboard lease --wait -- outboard launch …`."
        )
    notes += passed
    return allocation.variables_for([g for g in shown if g.uuid not in taken]) if passed else {}


def _torchrun(program: Sequence[str], ranks: int) -> list[str]:
    start = [sys.executable, "-m", _TORCHRUN, "--standalone", f"--nproc-per-node={ranks}"]
    # torchrun reads its own options anywhere before `--`, and fills in each `$`.
    filled = [word.replace("$", "$$") for word in program]
    if program[0].endswith(".py"):
        return [*start, "--", *filled]
    return [*start, "--no-python", "--", program[0], *filled[1:]]


def _rank(command: list[str], ignores_warnings: bool, own_mask: str = "") -> list[str]:
    """Return what a launcher starts. In one word, it takes none of the program's for its own."""
    lines = ["trap '' USR1 USR2"] * ignores_warnings
    if own_mask:
        is_here = f'[ "$(uname -n)" = {shlex.quote(socket.gethostname())} ]'
        mask = f"export {allocation.MASK}={shlex.quote(own_mask)}"
        lines.append(f'[ -z "${{{allocation.MASK}+set}}" ] && {is_here} && {mask}')
    if not lines and not any(map(_OF_LAUNCHERS.search, command)):
        return command
    lines.append("exec " + shlex.join(command).replace("{", "{''"))
    return ["/bin/sh", "-c", "; ".join(lines)]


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
    if code != 1 or not found or not launch.has_torchrun:
        return code
    return int(found[-1]) if int(found[-1]) > 0 else 128 - int(found[-1])


def warn_ranks(torchrun: int, number: int) -> None:
    """torchrun passes on only the signals that it ends with."""
    with contextlib.suppress(psutil.Error):
        for rank in psutil.Process(torchrun).children():
            with contextlib.suppress(psutil.Error):
                rank.send_signal(number)
