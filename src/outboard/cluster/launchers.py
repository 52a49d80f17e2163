"""Read a process's place in its job from its launcher's variables."""

import contextlib
import importlib.util
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from outboard import settings
from outboard.errors import BadSetting, CannotMeet
from outboard.schedulers import allocations

Variables = Mapping[str, str]
MAX_RANKS = 1 << 20
log = logging.getLogger("outboard")


@dataclass(frozen=True)
class Launcher:
    """Each field but the last two lists variables, of which the first that is set counts."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str = ""
    run: str = ""  # Together they name the run, and are the same in all its ranks.
    sign: str = ""  # A variable that must be set too.
    is_mpi: bool = False


LAUNCHERS = (  # The innermost wins, and ranks inherit the variables of those around it.
    Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "TORCHELASTIC_RUN_ID MASTER_PORT",
        sign="WORLD_SIZE",
    ),
    Launcher(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        run="PMIX_NAMESPACE OMPI_MCA_ess_base_jobid",
        is_mpi=True,
    ),
    Launcher(
        "mvapich",
        "MV2_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_SIZE",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "MV2_COMM_WORLD_LOCAL_SIZE",
        is_mpi=True,
    ),
    Launcher(
        "hydra",
        "PMI_RANK PMI_ID",
        "PMI_SIZE",
        "MPI_LOCALRANKID",
        "MPI_LOCALNRANKS",
        sign="MPI_LOCALRANKID",
        is_mpi=True,
    ),
    Launcher(
        "jsrun",
        "JSM_NAMESPACE_RANK",
        "JSM_NAMESPACE_SIZE",
        "JSM_NAMESPACE_LOCAL_RANK",
        "JSM_NAMESPACE_LOCAL_SIZE",
        run="PMIX_NAMESPACE",
    ),
    Launcher("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", run="FLUX_JOB_ID"),
    Launcher(
        "srun",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        run="SLURM_JOB_ID SLURM_STEP_ID",
        sign="SLURM_STEP_NUM_TASKS",
    ),
    Launcher(
        "pals",
        "PALS_RANKID PMI_RANK",
        "",
        "PALS_LOCAL_RANKID PMI_LOCAL_RANK",
        "PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        "PALS_APID",
        is_mpi=True,
    ),
)
ALONE = Launcher("none", "", "", "")


@dataclass(frozen=True)
class Place:
    launcher: Launcher = ALONE
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0  # These two are None if the launcher does not say.
    local_size: int | None = 1


def _number(variables: Variables, names: str) -> int | None:
    for name in names.split():
        if text := variables.get(name, "").strip():
            if not re.fullmatch(r"[0-9]{1,7}", text) or int(text) > MAX_RANKS:
                raise BadSetting(
                    f"{name} is {text[:40]!r}, and must be a number from 0 to {MAX_RANKS}.",
                    "Correct or unset it.",
                )
            return int(text)
    return None


def _has_started_us(launcher: Launcher, variables: Variables) -> bool:
    if not any(variables.get(name) for name in launcher.rank.split()):
        return False
    if launcher.name == "srun" and (not allocations.is_in_step(variables) or _is_typed(variables)):
        return False
    return not launcher.sign or bool(variables.get(launcher.sign))


def _is_typed(variables: Variables) -> bool:
    """Whether this was typed into `srun --pty bash`, whose other tasks run nothing.

    The ranks of a step that is started there inherit SLURM_PTY_PORT, but their task is no shell.
    """
    if not variables.get("SLURM_PTY_PORT") or variables["SLURM_PROCID"] != "0":
        return False
    with contextlib.suppress(psutil.Error, KeyError, ValueError):
        _, *arguments = psutil.Process(int(variables["SLURM_TASK_PID"])).cmdline()
        return all(word.startswith("-") for word in arguments)
    return True


def find_launcher(variables: Variables) -> Launcher:
    if not (chosen := settings.LAUNCHER.read(variables)):
        return next((row for row in LAUNCHERS if _has_started_us(row, variables)), ALONE)
    rows = {row.name: row for row in (*LAUNCHERS, ALONE)}
    if chosen not in rows:
        raise BadSetting(
            f"{settings.LAUNCHER.name} is {chosen!r}.", f"Use one of {', '.join(rows)}."
        )
    return rows[chosen]


def find_place(variables: Variables) -> Place:
    launcher = find_launcher(variables)
    if launcher is ALONE:
        return Place()
    rank = _number(variables, launcher.rank)
    if rank is None:
        raise BadSetting(
            f"{launcher.name} would set {launcher.rank}.", f"Unset {settings.LAUNCHER.name}."
        )
    local_size = _number(variables, launcher.local_size)
    if launcher.name == "srun":
        counts = allocations.expand_counts(variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = _number(variables, "SLURM_NODEID") or 0
        local_size = counts[node] if node < len(counts) else None
    size = _number(variables, f"{launcher.size} WORLD_SIZE PMI_SIZE")
    if size is None:
        size = _guess_size(launcher, variables, rank, local_size)
    if rank >= size:
        raise CannotMeet(
            f"This is rank {rank} by {launcher.name}'s variables, and the world size is {size}.",
            "Ranks count from 0. Unset a WORLD_SIZE that is left from another job.",
        )
    return Place(launcher, rank, size, _number(variables, launcher.local_rank), local_size)


def _guess_size(launcher: Launcher, variables: Variables, rank: int, local_size: int | None) -> int:
    if (world := mpi_world(launcher)) and world.Get_size() > max(rank, 1):
        return int(world.Get_size())
    hosts = allocations.find_allocation(variables).hosts
    if launcher.name == "pals" and hosts and local_size:
        if rank == 0:
            log.warning(
                "outboard: Guessing the world size: %d ranks on each of the job's %d nodes.",
                local_size,
                len(hosts),
            )
        return local_size * len(hosts)
    raise CannotMeet(
        f"This launcher ({launcher.name}) does not say how many ranks there are.",
        "Start the job with `outboard launch`, or export WORLD_SIZE.",
    )


def mpi_world(launcher: Launcher) -> Any:
    """Importing mpi4py can hang or abort, so it is a last resort, and only under MPI."""
    if launcher.is_mpi and importlib.util.find_spec("mpi4py"):
        with contextlib.suppress(ImportError, RuntimeError):
            return importlib.import_module("mpi4py.MPI").COMM_WORLD
    return None


def _local_daemon(launcher: Launcher) -> psutil.Process | None:
    """The nearest ancestor that is no rank itself, past any wrapper scripts."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if not any(name in parent.environ() for name in launcher.rank.split()):
                return parent
    return None


def hydra_control(launcher: Launcher) -> str:
    """Return the host:port of the mpiexec that started us. Hydra has no other name for a run."""
    daemon = _local_daemon(launcher) if launcher.name in ("hydra", "mvapich") else None
    with contextlib.suppress(psutil.Error):
        words = " ".join(daemon.cmdline()) if daemon else ""
        found = re.search(
            r"--control-port (\S+):(\d+)|--upstream-host (\S+) --upstream-port (\d+)", words
        )
        return ":".join(filter(None, found.groups())) if found else ""
    return ""


def name_of_run(place: Place, variables: Variables) -> str:
    own = [variables.get(name, "") for name in place.launcher.run.split()]
    name = " ".join(filter(None, own)) or hydra_control(place.launcher)
    if not name and place.launcher.is_mpi and place.local_size == place.size:
        name = str(daemon.pid) if (daemon := _local_daemon(place.launcher)) else ""
    return f"{name or allocations.job_id(variables)} {settings.RUN_ID.read(variables)}"
