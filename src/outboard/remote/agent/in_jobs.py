"""What runs in a job other than a program: a look at its node, or a server, and the way to that.

No port is opened. Each connection to the server is a process on its node, started by srun or ssh.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import threading
import time
from typing import IO, Any

from outboard.errors import CannotRun
from outboard.remote.agent import facts, jobs, serving
from outboard.remote.agent.base import ROOT, line_for, read_record, sources_to
from outboard.remote.agent.channel import has_input, write_all
from outboard.remote.agent.spawning import variables_with

FACTS_SECONDS = 30 * 86400
_PIECE_BYTES = 256 << 10
# It runs on the node. The first line of its input is the socket's path.
_RELAY = """
import os, socket, threading
path = b""
while not path.endswith(b"\\n"):
    path += os.read(0, 1) or os._exit(1)
server = socket.socket(socket.AF_UNIX)
server.connect(path[:-1])
def copy(read, write):
    try:
        while data := read(262144):
            write(data)
    finally:
        os._exit(0)
def show(data):
    while data:
        data = data[os.write(1, data):]
threading.Thread(target=copy, args=(lambda size: os.read(0, size), server.sendall)).start()
show(b"@relay@")
copy(server.recv, show)
"""
_READY = b"@relay@"  # A login's start-up files may print before it.
_MAX_STRAY_BYTES = 1 << 20

_were_listening: dict[str, bool] = {}
_sockets: dict[str, str] = {}
_keepers: list[subprocess.Popen[bytes]] = []  # Each removes a folder when this process ends.


def node_facts(kind: str) -> dict[str, Any] | None:
    """Return what a job has seen of this kind of node, if that was not long ago."""
    found = read_record(ROOT / "nodes" / f"{kind}.json")
    return found if time.time() - found.get("seen", 0) < FACTS_SECONDS else None


def look_at_node(name: str, described: dict[str, Any], kind: str) -> None:
    call = f"note_node({str(ROOT / 'nodes' / f'{kind}.json')!r})"
    jobs.Job(name).create(described, line_for(sources_to(facts.__name__), call))


def start_job_server(name: str, described: dict[str, Any], python: str, paths: list[str]) -> str:
    """Return its token."""
    token = serving.socket_token(python, variables_with(paths))
    jobs.Job(name).create(described)
    return token


def submit_again(name: str) -> str:
    job = jobs.named(name)
    if job.record["kind"] != "server":
        raise CannotRun(f"{name} is a program on the host.", "Start it again as you first did.")
    if job.state(is_fresh=True) != jobs.OVER:
        raise CannotRun(f"{name} still has job {job.id}.", "It needs no other.")
    for stale in ("listening", "job.log"):
        (job.folder / stale).unlink(missing_ok=True)
    (job.folder / "wanted").touch()
    job.submit()
    return job.id


def await_change(name: str, seen: Any, seconds: float) -> dict[str, Any]:
    """Return the job's view once that is not `seen`. Asking also keeps its server alive."""
    job, deadline = jobs.named(name), time.monotonic() + seconds
    with contextlib.suppress(OSError):
        (job.folder / "wanted").touch()
    while True:
        os.listdir(job.folder)  # So that NFS forgets which files it thought absent.
        is_listening = (job.folder / "listening").exists()
        if _were_listening.get(name) != is_listening:
            _were_listening[name] = is_listening
            job.expect_change()
        state = job.state()
        view = [job.id, "serving" if is_listening and state == jobs.RUNNING else state]
        if view != seen or time.monotonic() > deadline or has_input(0.1):
            return {"mark": view, "log": job.log if state == jobs.OVER else ""}


def relay_socket(name: str) -> str:
    """Return a private socket here that leads to the job's server, while this login lasts."""
    if name not in _sockets:
        folder = serving.make_socket_folder()
        remover = 'read -r _; rm -rf -- "$1"'
        quiet: Any = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        command = ["sh", "-c", remover, "sh", folder]
        _keepers.append(subprocess.Popen(command, stdin=subprocess.PIPE, **quiet))
        listener = socket.create_server(f"{folder}/socket", family=socket.AF_UNIX)
        threading.Thread(target=_accept, args=(listener, jobs.named(name)), daemon=True).start()
        _sockets[name] = f"{folder}/socket"
    return _sockets[name]


def _accept(listener: socket.socket, job: jobs.Job) -> None:
    while True:
        threading.Thread(target=_relay, args=(listener.accept()[0], job), daemon=True).start()


def _relay(connection: socket.socket, job: jobs.Job) -> None:
    with (
        connection,
        contextlib.suppress(OSError, KeyError),
        (job.folder / "relay.log").open("w") as log,
    ):
        place = read_record(job.folder / "listening")
        python = [place["python"], "-IS", "-c", _RELAY]
        if job.is_slurms:
            options = [
                "--overlap",
                "--unbuffered",
                "--quiet",
                "--nodes=1",
                "--ntasks=1",
                "--mpi=none",
            ]
            command = ["srun", f"--jobid={job.id}", f"--nodelist={place['node']}", *options]
            command += ["--chdir=/", *python]
        else:  # PBS lets a job's owner log in to its nodes.
            command = ["ssh", "-T", "-o", "BatchMode=yes", "--", place["node"], shlex.join(python)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(command, stderr=log, env=jobs.outside_any_job(), **pipes) as step:
            assert step.stdin and step.stdout
            step.stdin.write(f"{place['socket']}\n".encode())
            threading.Thread(target=_send_on, args=(connection, step.stdin), daemon=True).start()
            stray = b""
            while _READY not in stray and len(stray) < _MAX_STRAY_BYTES:
                if not (data := step.stdout.read(_PIECE_BYTES)):
                    break
                stray += data
            try:
                connection.sendall(stray.partition(_READY)[2])
                while data := step.stdout.read(_PIECE_BYTES):
                    connection.sendall(data)
            finally:
                connection.shutdown(socket.SHUT_RDWR)


def _send_on(connection: socket.socket, step: IO[bytes]) -> None:
    with contextlib.suppress(OSError, ValueError), step:
        while data := connection.recv(_PIECE_BYTES):
            write_all(step.fileno(), data)


def relay_problem(name: str) -> str:
    with contextlib.suppress(OSError):
        return (jobs.named(name).folder / "relay.log").read_text(errors="replace")[-500:].strip()
    return ""


def stop_job_servers() -> None:
    for job in jobs.every():
        if job.record["kind"] != "program":
            job.cancel()
