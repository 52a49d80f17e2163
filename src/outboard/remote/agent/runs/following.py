"""Look after runs: list them, pass on their output and input, stop them and remove them."""

import contextlib
import signal
import socket
import threading
import time
from typing import Any

from outboard.errors import CannotRun
from outboard.process.table import Processes, family
from outboard.remote.agent import channel
from outboard.remote.agent.base import NODE
from outboard.remote.agent.runs import folders, results, supervisor
from outboard.remote.agent.runs.records import ELSEWHERE, Run
from outboard.remote.agent.runs.trees import PIECE_BYTES

STOP_SECONDS = 20  # For a program to save its work, between SIGTERM and SIGKILL.
_KILL_SECONDS = 10

_processes = Processes()
_attached: list[socket.socket] = []


def view_of(run: Run, counts_files: bool = False) -> dict[str, Any]:
    state, end, record = run.state, run.end, run.record
    view = {name: record[name] for name in ("program", "python", "node", "started", "streams")}
    view |= {name: end.get(name) for name in ("exit_code", "ended")}
    view |= {"name": run.name, "state": state}
    view["folder"] = str(results.project_of(run).work_folder(record["number"]))
    view["strays"] = results.strays_of(run)
    if counts_files:
        listed = results.describe(run)
        sizes = [each["mark"][1] for each in listed if each["is_there"] and not each["is_fetched"]]
        view |= {"unfetched_files": len(sizes), "unfetched_bytes": sum(sizes)}
    return view


def list_runs(names: list[str] | None, counts_files: bool) -> list[dict[str, Any]]:
    runs = Run.every() if names is None else filter(None, map(Run.find, names))
    return [view_of(run, counts_files) for run in runs]


def follow(name: str, asked: dict[str, Any]) -> dict[str, Any]:
    """Send the output from `offset`, and with `waits` until the run ends. Return its view."""
    run, offsets = Run.named(name), [asked["offset"]]
    with socket.socket(socket.AF_UNIX) as connection:
        is_there = run.record["node"] == NODE and not connection.connect_ex(run.record["address"])
        if is_there and supervisor.is_own_user(connection):
            _attached[:] = [connection]
            control("follow", asked)
            relay = threading.Thread(target=_relay, args=(connection, offsets), daemon=True)
            relay.start()
            while relay.is_alive():
                _take_controls(0.05)
            _attached.clear()
    while True:
        is_active = run.is_active
        with contextlib.suppress(FileNotFoundError), (run.folder / "output").open("rb") as file:
            file.seek(offsets[0])
            while data := file.read(PIECE_BYTES):
                channel.tell("output", 0, data)
                offsets[0] += len(data)
        if not (is_active and asked["waits"]):
            return view_of(run)
        _take_controls(1)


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
    for connection in _attached:
        with contextlib.suppress(OSError):
            connection.sendall(channel.encode(kind, value, data))


def stop_run(name: str) -> dict[str, Any]:
    """End the program and all that it started."""
    run = Run.named(name)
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
