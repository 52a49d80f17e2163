"""Start a run, once: asking again for the same name starts nothing."""

import contextlib
import os
import secrets
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from outboard.errors import OutboardError
from outboard.process.table import Processes
from outboard.remote.agent import base, channel, jobs, spawning
from outboard.remote.agent.base import NODE, write_record
from outboard.remote.agent.removing import delete_tree
from outboard.remote.agent.runs import folders, following, in_job, receiving, results, supervisor
from outboard.remote.agent.runs.projects import Project
from outboard.remote.agent.runs.records import RUNS, Run, read_list

KEPT_RUNS = 10  # Of a project's runs that the laptop has seen end, and fetched whole.
MAX_TOLD = 10_000
_OTHERS = ("RGPU_OPSERVER", "RGPU_SERVER", "VIRTUAL_ENV")  # The login's lead somewhere else.


def start_run(task: dict[str, Any]) -> dict[str, Any]:
    """Return `lacking`, the files to send first, or else what the user should hear."""
    arrival = receiving.current
    launcher = [sys.executable, "-IXutf8", "-c", base.READ_SOURCE]
    launcher = launcher if task["job"] else spawning.outliving_the_login(launcher)
    with arrival.project.locked():
        if Run.find(arrival.run):
            return {}
        preparation = folders.Preparation(arrival, task["is_fresh"])
        if lacking := preparation.lacking():
            return {"lacking": lacking}
        prepared = preparation.apply(arrival.run)
        try:
            _launch(launcher, arrival.run, arrival.project, prepared.number, task)
        except (OSError, OutboardError):
            delete_tree(RUNS / arrival.run)
            raise
        told = {key: getattr(prepared, key)[-MAX_TOLD:] for key in ("found", "newer", "missed")}
        with contextlib.suppress(
            OSError, OutboardError
        ):  # The run has started, whatever this does.
            told["forgotten"] = _forget_old_runs(arrival.project)
        return told


def _launch(launcher: list[str], name: str, project: Project, number: int, task: Any) -> None:
    records, top = RUNS / name, project.work_folder(number)
    (records / "site").mkdir(parents=True, exist_ok=True)
    (records / "output").touch()
    (records / "end.json").write_bytes(b" " * supervisor.END_BYTES)
    for path, text in (_other_names(task["python"]) | task["site"]).items():
        (file := records / "site" / path).parent.mkdir(exist_ok=True)
        file.write_text(text, "utf-8")
        file.chmod(0o700)
    (folder := top / task["folder"]).mkdir(parents=True, exist_ok=True)
    lease = task["lease"] and [*task["lease"], str(records / "started")]
    owned = {
        "records": str(records),
        "command": [*lease, *task["command"]],
        "folder": str(folder),
        "variables": _variables(task, top, records / "site") | {"PWD": str(folder)},
        "umask": spawning.logins_umask,
        **{key: task[key] for key in ("streams", "size", "is_made")},
    }
    record = {key: task[key] for key in ("program", "python", "paths", "streams", "is_detached")}
    record |= {"project": [project.id, project.name], "number": number, "node": NODE}
    record |= {"started": time.time(), "is_leased": bool(lease)}
    if task["job"]:
        write_record(records / "run.json", record | {"is_in_job": True})
        call = f"serve_in_job({owned!r})"
        jobs.Job(name).create(task["job"], base.line_for(base.sources_to(in_job.__name__), call))
        return
    address = f"\0outboard-{secrets.token_hex(16)}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        owned["listener"] = listener.fileno()
        process = subprocess.Popen(
            [*launcher, "outboard-run", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd="/",
            start_new_session=True,
        )
    assert process.stdin
    with process.stdin:  # It starts nothing until it is on record.
        record["address"] = address
        record |= {"pid": process.pid, "birth": Processes().birth(process.pid)}
        write_record(records / "run.json", record)
        process.stdin.write(
            base.line_for(base.sources_to(supervisor.__name__), f"serve({owned!r})")
        )


def _other_names(python: str) -> dict[str, str]:
    """Both usual names must mean this Python, though its folder may have others."""
    script = f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n'
    beside = (Path(python).with_name(name) for name in ("python", "python3"))
    return {f"bin/{p.name}": script for p in beside if not (p.exists() and p.samefile(python))}


def _variables(task: dict[str, Any], top: Path, site: Path) -> dict[str, str]:
    given: dict[str, str] = task["variables"]
    folder = os.path.dirname(task["python"])
    paths = [given.get("PYTHONPATH"), *(str(top / path) for path in task["roots"]), str(site)]
    paths += task["paths"]
    variables, commands = {"PYTHONUNBUFFERED": "1"}, [str(site / "bin"), folder, given.get("PATH")]
    if not task["job"]:  # A job has variables of its own.
        paths += () if task["is_made"] else spawning.logins_path()
        variables = {k: v for k, v in spawning.variables_with().items() if k not in _OTHERS}
        commands += os.get_exec_path()
    if os.path.exists(os.path.join(os.path.dirname(folder), "pyvenv.cfg")):
        variables["VIRTUAL_ENV"] = os.path.dirname(folder)
    lists = {"PYTHONPATH": paths, "PATH": commands}
    return variables | given | {key: ":".join(filter(None, lists[key])) for key in lists}


def _forget_old_runs(project: Project) -> list[str]:
    """Their files stay, for later runs to find."""
    done = [
        run
        for run in Run.every()
        if results.project_of(run) == project
        and not run.record["is_detached"]
        and (run.folder / "results.json").exists()
        and not (run.processes or run.is_active)
        and read_list(run.folder / "fetched.json").get("is_complete")
    ]
    for run in done[:-KEPT_RUNS]:
        folders.forget(run, {})
        jobs.remove_job(run.name)
    return [run.name for run in done[:-KEPT_RUNS]]


def await_start(name: str, seconds: float) -> dict[str, Any]:
    """Return the run's view once its program has started, or could not."""
    run, deadline = Run.named(name), time.monotonic() + seconds
    sign = run.folder / ("started" if run.record["is_leased"] else "program.json")
    while not sign.exists() and run.is_active and time.monotonic() < deadline:
        if channel.has_input(0.02):
            break
    return following.view_of(run) | {"has_started": sign.exists()}
