"""This user's servers on this host: start, list, hold and stop them.

There can be several, because an upgrade leaves the old one to whoever is still using it.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from outboard import parked
from outboard.errors import CannotDeploy
from outboard.process.locks import Lock, is_locked
from outboard.process.table import Process, Processes
from outboard.remote.agent.base import (
    HOME,
    LOGS,
    NODE,
    NOTE,
    PARKED,
    ROOT,
    TOKEN,
    log_path,
    read_record,
    token_for_sockets,
    write_record,
)
from outboard.remote.agent.channel import has_input, tell
from outboard.remote.agent.removing import note_as_made, unsorted_uploads
from outboard.remote.agent.spawning import outliving_the_login, variables_with

MAX_LOG_BYTES = 10 << 20  # A longer one is set aside when a server starts.
LOG_TAIL_BYTES = 16 << 10
STOP_SECONDS = 10
_FOLDER = ROOT / "servers" / NODE
_CHOICES = ROOT / "choices" / f"{NODE}.json"
_ESTABLISHED = "01"
_SOCKET_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_ASK_TOKEN = "from outboard.credentials import ensure_token; print('\\n' + ensure_token())"

_processes = Processes()
_notes_told: dict[str, int] = {}


def is_alive(record: dict[str, Any]) -> bool:
    return bool(record.get("birth")) and _processes.birth(record["pid"]) == record["birth"]


def records() -> Iterator[dict[str, Any]]:
    return filter(None, map(read_record, sorted(_FOLDER.glob("*.json"))))


def sessions_file(name: str) -> Path:
    return _FOLDER / f"{name}.sessions"


def sessions_of(record: dict[str, Any], every: list[Process]) -> list[Process]:
    """A session is a child of the server. A leased server is itself a child of its record's."""
    servers = {record["pid"]}
    if record.get("is_leased"):
        servers = {process.pid for process in every if process.parent == record["pid"]}
    return [process for process in every if process.parent in servers]


def _connected_ports() -> set[int]:
    ports = set()
    with contextlib.suppress(OSError):
        for row in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, near, _, state = row.split()[:4]
            if state == _ESTABLISHED:
                ports.add(int(near.partition(":")[2], 16))
    return ports


def survey() -> dict[str, Any]:
    every = _processes.every()
    servers = [record for record in records() if is_alive(record)]
    for record in servers:
        record["sessions"] = len(sessions_of(record, every))
        record["is_held"] = is_locked(_FOLDER / f"{record['name']}.users")
        if not os.path.exists(record.get("socket", "/")):  # A cleaner of /tmp has taken it.
            record["socket"] = None
        record["has_tcp_client"] = bool(record["port"]) and record["port"] in _connected_ports()
    return {
        "servers": servers,
        "choices": read_record(_CHOICES),
        "log": str(log_path()),
        "has_unsorted_uploads": bool(unsorted_uploads()),
    }


def remember(choices: dict[str, Any]) -> None:
    write_record(_CHOICES, read_record(_CHOICES) | choices)


def start(record: dict[str, Any], arguments: list[str], paths: list[str], lease: list[str]) -> None:
    """A record with no port gets a socket that only this user can open."""
    for other in list(records()):
        if not is_alive(other):
            _remove_socket(other)
    python, variables = record["python"], variables_with(paths)
    variables["OUTBOARD_DEPLOYED"] = "1"
    variables["OUTBOARD_SESSIONS"] = str(sessions_file(record["name"]))
    # As if it were activated: Inductor looks there for its tools.
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    folder = HOME if HOME.is_dir() else ROOT
    options: Any = {"stdin": subprocess.DEVNULL, "env": variables, "cwd": folder}
    _FOLDER.mkdir(parents=True, exist_ok=True)
    path, printed = (_FOLDER / f"{record['name']}.{kind}" for kind in ("json", "out"))
    with _open_log() as log, printed.open("wb") as output:
        log_start, token = log.seek(0, os.SEEK_END), _token(python, log, options)
        command = [python, "-P", "-m", "outboard", *arguments]
        if record["port"] is None:
            record["path"] = os.path.join(make_socket_folder(), "socket")
            command.append(f"--socket={record['path']}")
            token = variables["RGPU_TOKEN"] = token_for_sockets(token)
        else:
            command.append(f"--port={record['port']}")
        if lease:
            hold(record["name"])
            variables["OUTBOARD_LEASED_SERVER"] = "1"
            users = str(_FOLDER / f"{record['name']}.users")
            command = [*command[:4], "lease-server", "--", users, *lease, *command]
        server = subprocess.Popen(
            outliving_the_login(command),
            stdout=output,
            stderr=log,
            start_new_session=True,
            **options,
        )
    # Recorded at once, as not ready, so that an interrupted deployment leaves no stranger behind.
    record |= {
        "pid": server.pid,
        "birth": _processes.birth(server.pid),
        "token": token,
        "paths": paths,
    }
    write_record(path, record | {"port": None, "log_start": log_start})


def _token(python: str, log: IO[bytes], options: Any) -> str:
    log_start, had_token = log.tell(), TOKEN.exists()
    command = [python, "-P", "-c", _ASK_TOKEN]
    asked = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, **options)
    if asked.returncode != 0:
        raise _death("The server could not start", log_start)
    if not had_token and TOKEN.exists():
        note_as_made({TOKEN})
    return str(asked.stdout.splitlines()[-1].decode())


def socket_token(python: str, variables: dict[str, str]) -> str:
    with _open_log() as log:
        options = {"stdin": subprocess.DEVNULL, "env": variables}
        return token_for_sockets(_token(python, log, options))


def _open_log() -> IO[bytes]:
    """Only a write tells that a disk or a quota is full."""
    for path in dict.fromkeys((log_path(), LOGS[1])):
        try:
            if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
                path.replace(f"{path}.old")
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
                log.write(time.strftime("outboard: %Y-%m-%d %H:%M:%S starting\n").encode())
            if path.is_file():
                path.chmod(0o600)
            break
        except OSError:
            if path == LOGS[1]:
                raise
    return path.open("ab")


def make_socket_folder() -> str:
    """A home folder's path may be too long for a socket, or its file system have none."""
    for parent in _SOCKET_PLACES[:-1]:
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix="outboard-", dir=parent)
    return tempfile.mkdtemp(prefix="outboard-", dir=_SOCKET_PLACES[-1])


def await_listening(name: str, seconds: float) -> None:
    path, deadline = _FOLDER / f"{name}.json", time.monotonic() + seconds
    record = read_record(path)
    while not has_input(0.05):
        is_running = is_alive(record)
        if found := re.search(r"^LISTENING \S+:(\S+)\n", _pass_on_notes(name), re.MULTILINE):
            place = {"socket": found[1]} if "path" in record else {"port": int(found[1])}
            write_record(path, record | place)
            return
        if not is_running or time.monotonic() > deadline:
            stop(name)
            how = f"was not ready in {seconds:g} s" if is_running else "exited"
            raise _death(
                f"The server {how}",
                record.get("log_start", 0),
            )
    stop(name)  # The client has left.


def _pass_on_notes(name: str) -> str:
    """Return all that the server has printed."""
    text = ""
    with contextlib.suppress(FileNotFoundError):
        text = (_FOLDER / f"{name}.out").read_text(errors="replace")
    notes = re.findall(rf"^{NOTE}(.*)\n", text, re.MULTILINE)
    for note in notes[_notes_told.get(name, 0) :]:
        tell("say", note)
    _notes_told[name] = len(notes)
    return text


def _death(what: str, log_start: int) -> CannotDeploy:
    lines = logs(log_start).splitlines()
    is_traceback = "Traceback (most recent call last):" in lines
    cause = "\n".join(lines[-1:] if is_traceback else lines[-24:]) or "It logged nothing."
    usual = " (~/opserver.log)" if log_path() == LOGS[0] else ""
    return CannotDeploy(f"{what}:\n{cause}", f"\nThe log is {log_path()} on the host{usual}.")


def logs(start: int = 0) -> str:
    with contextlib.suppress(FileNotFoundError), log_path().open("rb") as file:
        first = max(start, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES)
        file.seek(first)
        text = file.read(LOG_TAIL_BYTES).decode(errors="replace")
        return text if first == start else text.partition("\n")[2]
    return ""


def doctor(name: str) -> str:
    """Return the JSON of `outboard doctor`, run as this server is."""
    record = read_record(_FOLDER / f"{name}.json")
    command = [record["python"], "-P", "-m", "outboard", "doctor", "--json"]
    variables = variables_with(record["paths"]) | {"RGPU_OPSERVER": ""}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=variables)
    return done.stdout.decode(errors="replace")


def stop(name: str) -> None:
    record = read_record(_FOLDER / f"{name}.json")
    (_FOLDER / f"{name}.json").unlink(missing_ok=True)  # First, so that no holder restarts it.
    has_told = False
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + STOP_SECONDS
        last_deadline = deadline + (number == signal.SIGTERM) * parked.PARKING_SECONDS
        with contextlib.suppress(ProcessLookupError):
            if is_alive(record):
                os.kill(record["pid"], number)
        while is_alive(record) and time.monotonic() < deadline:
            time.sleep(0.02)
            if deadline - time.monotonic() < STOP_SECONDS - 1 and _is_any_being_parked():
                if not has_told:
                    tell("say", "Waiting for sessions to be parked.")
                deadline, has_told = min(time.monotonic() + STOP_SECONDS, last_deadline), True
    _remove_socket(record)
    for path in _FOLDER.glob(f"{name}.*"):
        path.unlink(missing_ok=True)


def _is_any_being_parked() -> bool:
    return any(entry.is_busy for entry in parked.entries(PARKED))


def _remove_socket(record: dict[str, Any]) -> None:
    if path := record.get("path"):
        for delete, target in ((os.unlink, path), (os.rmdir, os.path.dirname(path))):
            with contextlib.suppress(OSError):
                delete(target)


def stop_all() -> None:
    for record in list(records()):
        stop(record["name"])


def hold(name: str) -> bool:
    """Count as a user of this server from now on, though the program has yet to connect."""
    with contextlib.suppress(FileNotFoundError):
        Lock(_FOLDER / f"{name}.users").take(is_shared=True)
    return is_alive(read_record(_FOLDER / f"{name}.json"))


def has_died(name: str) -> bool:
    """Whether it has gone without being told to stop, as at a reboot."""
    record = read_record(_FOLDER / f"{name}.json")
    return bool(record) and not is_alive(record)


def watch(name: str) -> None:
    """Return when the client speaks or leaves, or the server goes."""
    while not has_input(0.25):
        _pass_on_notes(name)
        if not is_alive(read_record(_FOLDER / f"{name}.json")):
            return
