"""Fit a step with a rank for each GPU into a Slurm job, however that was asked for."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outboard.schedulers import allocations, slurm

# srun would take these from the job, whose tasks are not ours.
_OF_TASKS = (
    *("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_CPUS_PER_GPU"),
)
_OF_STEPS = ("SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_DISTRIBUTION")


@dataclass(frozen=True)
class Held:
    """What the job has on the nodes that are used. A list is empty if Slurm does not say."""

    job: allocations.Allocation
    gpus: list[int]
    cores: list[int]
    is_by_task: bool


def held_by(job: allocations.Allocation, nodes: int, variables: Mapping[str, str]) -> Held:
    number = variables.get("SLURM_JOB_ID")
    by_node, is_by_task = slurm.gpus_by_node(number) if number else ({}, False)
    gpus = [by_node.get(host, 0) for host in job.hosts[:nodes]]
    cores = allocations.expand_counts(variables.get("SLURM_JOB_CPUS_PER_NODE", ""))[:nodes]
    return Held(job, gpus if all(gpus) else [], cores, is_by_task)


def is_batch_script(variables: Mapping[str, str]) -> bool:
    """In a container that the script started, a step would start outside it."""
    return (
        variables.get("ENVIRONMENT") == "BATCH"
        and not allocations.is_in_step(variables)
        and not variables.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}
        and bool(shutil.which("srun", path=variables.get("PATH")))
    )


def srun(
    held: Held, tasks: Sequence[int], variables: Mapping[str, str], notes: list[str]
) -> list[str]:
    hosts, hidden = held.job.hosts[: len(tasks)], [*_OF_TASKS]
    options = [f"--nodes={len(tasks)}", f"--ntasks={sum(tasks)}"]
    is_even, is_part = len(set(tasks)) == 1, len(tasks) < len(held.job.hosts)
    if is_even:
        options += [f"--ntasks-per-node={tasks[0]}", "--kill-on-bad-exit=1"]
        options += [f"--nodelist={','.join(hosts)}"] * is_part
    else:  # As from --gpus, which may put three on one node and one on another.
        each = ",".join(host for host, n in zip(hosts, tasks, strict=True) for _ in range(n))
        options += ["--distribution=arbitrary", f"--nodelist={each}", "--kill-on-bad-exit=1"]
        hidden.append("SLURM_NTASKS_PER_NODE")
    if held.gpus and (held.is_by_task or is_part):
        is_alike = len(set(held.gpus)) == 1
        options.append(
            f"--gpus-per-node={held.gpus[0]}" if is_alike else f"--gpus={sum(held.gpus)}"
        )
        hidden.append("SLURM_GPUS")
    if allocations.is_in_step(variables):  # That step, such as a shell's, holds all of the job.
        options.append("--overlap")
        hidden += _OF_STEPS
    options += _core_options(held, tasks, variables, notes)
    unset = [word for name in hidden if name in variables for word in ("-u", name)]
    return [*(["env", *unset] if unset else []), "srun", *options]


def _core_options(
    held: Held, tasks: Sequence[int], variables: Mapping[str, str], notes: list[str]
) -> list[str]:
    """srun does not inherit the job's cores per task in every version."""
    asked = sum(allocations.expand_counts(variables.get("SLURM_CPUS_PER_TASK", "")))
    job_tasks = max(held.job.tasks // max(len(held.job.hosts), 1), 1)
    cores = held.cores or [asked * job_tasks] * len(tasks)
    if not all(cores):
        return []
    if share := min(count // ranks for count, ranks in zip(cores, tasks, strict=False)):
        return [f"--cpus-per-task={share}"] if asked or tasks == [1] else []
    notes.append(
        f"Warning: a node has only {min(cores)} core(s) for {max(tasks)} ranks, which is slow. "
        "Ask Slurm for --cpus-per-gpu=4 or more."
    )
    return ["--overcommit"]
