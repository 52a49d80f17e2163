"""Look after runs: list them, pass on their output and input, stop them and remove them."""

import contextlib
import signal
import socket
import threading
import time
from typing import Any

from outboard.errors import CannotRun
from outboard.process.table import Processes, family
from outboard.remote.agent import channel, jobs
from outboard.remote.agent.base import NODE
from outboard.remote.agent.runs import folders, results, supervisor
from outboard.remote.agent.runs.records import ACTIVE, ELSEWHERE, ENDED, QUEUED, Run
from outboard.remote.agent.runs.trees import PIECE_BYTES

STOP_SECONDS = 20  # For a program to save its work, between SIGTERM and SIGKILL.
_KILL_SECONDS = 10
_STOPS = ("SIGINT", "SIGQUIT", "SIGTERM")

_processes = Processes()
_attached: list[socket.socket] = []
_in_job: list[Run] = []


def view_of(run: Run, counts_files: bool = False) -> dict[str, Any]:
    state, end, record = run.state, run.end, run.record
    view = {name: record[name] for name in ("program", "python", "node", "started", "streams")}
    view |= {name: end.get(name) for name in ("exit_code", "ended")}
    view |= {"name": run.name, "state": state, "job": run.job and run.job.id}
    view["job_log"] = run.job.log if run.job and state not in ACTIVE else ""
    view["folder"] = str(results.project_of(run).work_folder(record["number"]))
    view["strays"] = results.strays_of(run)
    if counts_files:
        listed = results.describe(run)
        sizes = [each["mark"][1] for each in listed if each["is_there"] and not each["is_fetched"]]
        view |= {"unfetched_files": len(sizes), "unfetched_bytes": sum(sizes)}
    return view


def list_runs(names: list[str] | None, counts_files: bool) -> list[dict[str, Any]]:
    runs = Run.every() if names is None else filter(None, map(Run.find, names))
    asked = (job for job in jobs.every() if names is None or job.name in names)
    servers = [job for job in asked if job.record["kind"] != "program"]
    return [view_of(run, counts_files) for run in runs] + list(map(_view_of_server, servers))


def _view_of_server(job: jobs.Job) -> dict[str, Any]:
    """Its program is on the laptop."""
    state = ENDED if job.state() == jobs.OVER else job.state()
    view = {"name": job.name, "state": state, "job": job.id, "is_server": True}
    return view | {"strays": [], "unfetched_files": 0}


def follow(name: str, asked: dict[str, Any]) -> dict[str, Any]:
    """Send the output from `offset`, and with `waits` until the run ends. Return its view."""
    run, offsets = Run.named(name), [asked["offset"]]
    _in_job[:] = [run] * bool(run.job)
    with socket.socket(socket.AF_UNIX) as connection:
        is_here = run.record["node"] == NODE and not run.job
        if (
            is_here
            and not connection.connect_ex(run.record["address"])
            and supervisor.is_own_user(connection)
        ):
            _attached[:] = [connection]
            control("follow", asked)
            relay = threading.Thread(target=_relay, args=(connection, offsets), daemon=True)
            relay.start()
            while relay.is_alive():
                _take_controls(0.05)
            _attached.clear()
    while True:
        state = run.state
        with contextlib.suppress(FileNotFoundError), (run.folder / "output").open("rb") as file:
            file.seek(offsets[0])
            while data := file.read(PIECE_BYTES):
                channel.tell("output", 0, data)
                offsets[0] += len(data)
        if state not in ACTIVE or not asked["waits"] or (run.job and state == QUEUED):
            return view_of(run)  # The laptop tells why a job waits, and then asks again.
        _take_controls(0.2 if run.job else 1)


def _relay(connection: socket.socket, offsets: list[int]) -> None:
    with contextlib.suppress(OSError), connection.makefile("rb") as reader:
        for kind, taken, data in supervisor.messages_in(reader):
            channel.tell(kind, taken, data)
            offsets[0] += len(data)


def _take_controls(seconds: float) -> None:
    if channel.has_input(seconds):
        _, (kind, value), data = channel.receive()
        control(kind, value, data)


def control(kind: str, value: Any, data: bytes | None = None) -> None:
    """Pass input, a signal or the terminal's size to the run that is being followed."""
    for run in _in_job if kind == "signal" else ():
        _signal_job(run, value)
    for connection in _attached:
        with contextlib.suppress(OSError):
            connection.sendall(channel.encode(kind, value, data))


def _signal_job(run: Run, name: str) -> None:
    """A program that is told to stop gets time to save, but not the rest of the allocation."""
    assert run.job
    is_stop, is_queued = name in _STOPS, run.job.state(is_fresh=True) == jobs.QUEUED
    if is_stop:
        (run.folder / "stopped").touch()
    if is_stop and (is_queued or name == "SIGTERM"):
        run.job.cancel()
    elif not is_queued:
        run.job.send(name)
        if is_stop:
            (timer := threading.Timer(STOP_SECONDS, run.job.cancel)).daemon = True
            timer.start()


def stop_run(name: str) -> dict[str, Any]:
    """End the program and all that it started."""
    if not Run.find(name) and (job := jobs.Job(name)) in jobs.every():
        job.cancel()
        return _view_of_server(job)
    run = Run.named(name)
    if run.job:
        if run.is_active:
            (run.folder / "stopped").touch()
        run.job.cancel()
        return view_of(run)
    if run.state == ELSEWHERE:
        raise CannotRun(
            f"{name} is on {run.record['node']}, and this login reached {NODE}, which shares its "
            "home folder.",
            f"Stop it there. If that machine is gone, delete {run.folder}.",
        )
    if run.is_active:
        with contextlib.suppress(OSError):
            (run.folder / "stopped").touch()
        for first in run.processes[:1]:  # The supervisor passes it on.
            _processes.send(first, signal.SIGTERM)
        deadline = time.monotonic() + STOP_SECONDS
        while run.is_active and time.monotonic() < deadline:
            time.sleep(0.05)
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        rest = [p for p in family(run.processes, _processes.every()) if p.pid != run.record["pid"]]
        if not (rest or run.is_active):
            return view_of(run)
        for process in rest:
            _processes.send(process, signal.SIGKILL)
        time.sleep(0.05)
    raise CannotRun(
        f"{name} outlives SIGKILL, so it is stuck in a driver or on a disk.", "Try later."
    )


def remove_run(name: str) -> None:
    if run := Run.find(name):
        stop_run(name)
        made = results.results_of(run)
        with results.project_of(run).locked():
            folders.forget(run, made)
        for process in run.processes:  # A supervisor that still holds output for a full disk.
            _processes.send(process, signal.SIGKILL)
    jobs.remove_job(name)
