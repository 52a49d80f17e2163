"""Write a job script. Schedulers unquote differently, so directives take only plain words."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from outboard import settings
from outboard.errors import BadSetting
from outboard.schedulers import pbs, slurm
from outboard.schedulers.asking import scheduler_here
from outboard.schedulers.request import Request, objections, warning_seconds
from outboard.schedulers.sites import Site

_MODULE_SETUP = """\
if ! command -v module >/dev/null; then
    for file in /etc/profile.d/{z00_modules,z00_lmod,lmod,modules}.sh; do
        if [ -r "$file" ]; then source "$file"; break; fi
    done
fi"""
_SHOW = "import sys, torch; print('Python:', sys.executable); print('torch:', torch.__version__)"


def _word(what: str, text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.,@+/-]{0,99}", text):
        raise BadSetting(
            f"The {what} {text[:60]!r} cannot stand in a directive.",
            "Use letters, digits, and _ . + or -.",
        )
    return text


def _array(text: str, scheduler: str) -> str:
    span = r"\d{1,7}-\d{1,7}(:\d{1,7})?"
    each = rf"({span}|\d{{1,7}})"
    form = rf"{each}(,{each}){{0,999}}" if scheduler == "slurm" else span
    if not re.fullmatch(rf"{form}(%\d{{1,7}})?", text := text.replace(" ", "")):
        raise BadSetting(
            f"{text[:60]!r} is not an array's range.", "Write 0-9, or 0-99%10 for ten at a time."
        )
    return text


def _further(text: str) -> str:
    text = re.sub(r"^#(SBATCH|PBS) +", "", text.strip())
    if not re.fullmatch(r"-[ -~]{1,1000}", text):
        raise BadSetting(
            f"{text[:60]!r} is not a directive.",
            "Give one line of options, such as --directive=--constraint=a100.",
        )
    return text


def cores_for_rank(site: Site, request: Request) -> int | None:
    """Return a GPU's share of the cores, on the smallest of the nodes that the job could get."""
    gpus, queue = request.gpus_per_node or 1, request.queue or site.queue
    if site.cores_per_node:
        return max(site.cores_per_node // (site.gpus_per_node or gpus), 1)
    if scheduler_here() != site.scheduler:
        return None
    if site.scheduler == "pbs":
        nodes = [kind for kind in pbs.nodes() if kind.queue in (None, queue)]
    else:
        names = queue.split(",") if queue else []
        chosen = (p for p in slurm.partitions() if p.name in names or (p.is_default and not names))
        nodes = [kind for partition in chosen for kind in partition.nodes]
    shares = [
        max(kind.cores // sum(kind.gpus.values()), 1)
        for kind in nodes
        if sum(n for name, n in kind.gpus.items() if request.gpu_type in (None, name)) >= gpus
    ]
    return min(shares, default=None)


def _directives(site: Site, request: Request, name: str) -> list[str]:
    nodes, gpus, seconds = request.nodes or 1, request.gpus_per_node or 1, request.seconds or 3600
    time = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    named = {"job name": name, "account": request.account, "queue": request.queue or site.queue}
    named |= {"GPU type": request.gpu_type, "QOS": request.qos}
    name, account, queue, gpu_type, qos = (_word(k, v) if v else "" for k, v in named.items())
    megabytes = request.ram_bytes and -(-request.ram_bytes >> 20)
    array = request.array and _array(request.array, site.scheduler)
    if site.scheduler == "pbs":
        if qos or (array and request.requeues is not None):
            raise BadSetting(
                "PBS has no QOS." if qos else "PBS cannot queue one job of an array again.",
                "Give the site's own resource with --directive." if qos else "Drop one of the two.",
            )
        chunk = {"ncpus": gpus * (request.cores_per_rank or 1), "mpiprocs": gpus, "ngpus": gpus}
        chunks = [f"{key}={value}" for key, value in chunk.items()]
        chunks += [f"mem={megabytes}mb"] * bool(megabytes) + [f"gpu_type={gpu_type}"] * bool(
            gpu_type
        )
        flags = {"-N": name, "-A": account, "-q": queue, "-J": array}
        lines = [f"{flag} {value}" for flag, value in flags.items() if value]
        lines += [f"-l walltime={time}", f"-l select={nodes}:{':'.join(chunks)}"]
        lines += ["-l place=scatter", "-j oe"]  # Or two chunks may share a node.
        lines += ["-r y"] * bool(array)
        return [f"#PBS {line}" for line in (*lines, *map(_further, request.directives))]
    options = {
        "job-name": name,
        "account": account,
        "partition": queue,
        "qos": qos,
        "time": time,
        "nodes": nodes,
        "ntasks-per-node": gpus,
        "gpus-per-node": f"{gpu_type}:{gpus}" if gpu_type else gpus,
        "cpus-per-task": request.cores_per_rank,
        "mem": megabytes and f"{megabytes}M",
        "array": array,
        "open-mode": "append",  # Or a job that is preempted erases its log when it runs again.
    }
    lines = [f"--{option}={value}" for option, value in options.items() if value]
    if request.requeues is not None:
        lines += [f"--signal=B:USR1@{warning_seconds(seconds)}"]
        lines += ["--requeue" if request.requeues else "--no-requeue"]
    return [f"#SBATCH {line}" for line in (*lines, *map(_further, request.directives))]


def _activation(conda: str | None, venv: Path | None) -> list[str]:
    """With neither, the job gets the environment that this runs in."""
    if not conda and not venv:
        if Path(sys.prefix, "conda-meta").is_dir():
            conda = sys.prefix
        elif sys.prefix != sys.base_prefix:
            venv = Path(sys.prefix)
        else:
            raise BadSetting(
                "This Python is in no environment.", "Name the job's with --conda or --venv."
            )
    if venv:
        return [f"source {shlex.quote(str(venv.expanduser().absolute() / 'bin/activate'))}"]
    program = os.environ.get("CONDA_EXE")
    hook = f'eval "$({shlex.quote(program or "conda")} shell.bash hook)"'
    return [hook, f"conda activate {shlex.quote(conda or '')}"]


def check_request(site: Site, request: Request) -> None:
    if problems := list(objections(request, site)):
        raise BadSetting(" ".join(problems), "Change the job's options: --help lists them.")
    _directives(site, request, "job")


def script(
    site: Site,
    request: Request,
    name: str,
    modules: Sequence[str],
    setup: Sequence[str],
    body: Sequence[str],
) -> str:
    """Return any job's script. Its body ends with `exec`, so that signals reach what it runs."""
    check_request(site, request)
    start = ["trap '' USR1 USR2  # A warning is for the ranks, and must not end this shell."]
    if request.requeues is not None and site.scheduler == "pbs":
        start.append(f'{settings.JOB_SCRIPT.name}="{request.seconds or 3600} $(realpath "$0")"')
        start.append(f"export {settings.JOB_SCRIPT.name}")
    loading = ["module purge"] if site.modules else []
    if modules := [*site.modules, *modules]:
        loading.append(f"module load {shlex.join(modules)}")
    directives = _directives(site, request, name)
    paragraphs = [
        ["#!/bin/bash -l", *directives, "# shellcheck disable=SC1090,SC1091,SC2016"],
        [*start, _MODULE_SETUP],
        ["set -eo pipefail", *loading, *site.setup, *setup],
        body,
    ]
    return "\n\n".join(map("\n".join, paragraphs)) + "\n"


def launch_options(request: Request) -> list[str]:
    options = ["--nodes", request.nodes or 1, "--gpus-per-node", request.gpus_per_node or 1]
    options += ["--requeue", request.requeues] if request.requeues is not None else []
    return list(map(str, options))


def write_script(
    site: Site,
    site_name: str,
    request: Request,
    program: Sequence[str],
    name: str | None = None,
    modules: Sequence[str] = (),
    conda: str | None = None,
    venv: Path | None = None,
) -> str:
    """Return the script of `job new`."""
    name = name or re.sub(r"[^A-Za-z0-9_.-]", "_", Path(program[0]).stem).strip("-.")[:60] or "job"
    body = [
        f"cd {shlex.quote(os.getcwd())}",
        f"export {settings.SITE.name}={shlex.quote(site_name)}",
        f"exec python -m outboard launch {shlex.join([*launch_options(request), '--', *program])}",
    ]
    setup = [*_activation(conda, venv), f'python -c "{_SHOW}"']
    return script(site, request, name, modules, setup, body)
