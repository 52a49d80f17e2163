"""Write a job script. Schedulers unquote differently, so directives take only plain words."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from outboard import settings
from outboard.errors import BadSetting
from outboard.schedulers.request import Request, objections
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


def _directives(site: Site, request: Request, name: str) -> list[str]:
    nodes, gpus, seconds = request.nodes or 1, request.gpus_per_node or 1, request.seconds or 3600
    time = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    named = {"job name": name, "account": request.account, "queue": request.queue or site.queue}
    values = [text and _word(what, text) for what, text in named.items()]
    cores = site.cores_per_node and max(
        site.cores_per_node * gpus // (site.gpus_per_node or gpus), gpus
    )
    if site.scheduler == "pbs":
        given = [
            f"{flag} {value}"
            for flag, value in zip(("-N", "-A", "-q"), values, strict=True)
            if value
        ]
        select = f"-l select={nodes}:ncpus={cores or gpus}:mpiprocs={gpus}:ngpus={gpus}"
        return [f"#PBS {line}" for line in (*given, f"-l walltime={time}", select, "-j oe")]
    options = dict(zip(("job-name", "account", "partition"), values, strict=True)) | {
        "time": time,
        "nodes": nodes,
        "ntasks-per-node": gpus,
        "gpus-per-node": gpus,
        "cpus-per-task": cores and cores // gpus,
    }
    return [f"#SBATCH --{option}={value}" for option, value in options.items() if value]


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
    if problems := list(objections(request, site)):
        raise BadSetting(" ".join(problems), "`outboard job new --help` lists the options.")
    name = name or re.sub(r"[^A-Za-z0-9_.-]", "_", Path(program[0]).stem).strip("-.")[:60] or "job"
    loading = []
    if modules := [*site.modules, *modules]:
        loading = [
            *(["module purge"] if site.modules else []),
            f"module load {shlex.join(modules)}",
        ]
    launch = [
        "--nodes",
        str(request.nodes or 1),
        "--gpus-per-node",
        str(request.gpus_per_node or 1),
    ]
    paragraphs = [
        [
            "#!/bin/bash -l",
            *_directives(site, request, name),
            "# shellcheck disable=SC1090,SC1091,SC2016",
        ],
        [_MODULE_SETUP],
        [
            "set -eo pipefail",
            *loading,
            *site.setup,
            *_activation(conda, venv),
            f'python -c "{_SHOW}"',
        ],
        [
            f"cd {shlex.quote(os.getcwd())}",
            f"export {settings.SITE.name}={shlex.quote(site_name)}",
            f"exec python -m outboard launch {shlex.join([*launch, '--', *program])}",
        ],
    ]
    return "\n\n".join(map("\n".join, paragraphs)) + "\n"
