"""A server's sessions: whose they are, what they hold, and ending one alone, live or parked."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import Any

from outboard import parked
from outboard.errors import CannotDeploy
from outboard.process.table import Process, Processes
from outboard.remote.agent import facts, serving
from outboard.remote.agent.base import PARKED, read_record

_processes = Processes()


def list_sessions() -> list[dict[str, Any]]:
    """What a server has not noted, as the shim's does not, is null."""
    every, found = _processes.every(), []
    servers = [record for record in serving.records() if serving.is_alive(record)]
    on_gpus = _gpu_bytes() if any(record["device"] != "cpu" for record in servers) else {}
    for record in servers:
        noted = read_record(serving.sessions_file(record["name"])).get("sessions", {})
        for process in serving.sessions_of(record, every):
            client = noted.get(str(process.pid), {})
            found.append(
                {
                    "id": process.pid,
                    "server": record["pid"],
                    "program": client.get("program") or None,
                    "origin": client.get("origin") or None,
                    "age_seconds": round(_processes.age_seconds(process)),
                    "gpu_bytes": on_gpus.get(process.pid),
                    "ram_bytes": _ram_bytes(process),
                }
            )
    return found


def _gpu_bytes() -> dict[int, int]:
    used: dict[int, int] = {}
    listed = facts.smi("--query-compute-apps=pid,used_memory")
    for pid, mebibytes in re.findall(r"^(\d+), (\d+) MiB", listed, re.MULTILINE):
        used[int(pid)] = used.get(int(pid), 0) + (int(mebibytes) << 20)
    return used


def _ram_bytes(process: Process) -> int | None:
    with contextlib.suppress(OSError):
        pages = Path(f"/proc/{process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")
    return None


def list_parked() -> list[dict[str, Any]]:
    return [
        {
            "id": record.process,
            "program": record.program or None,
            "origin": record.origin or None,
            "reason": record.reason,
            "parked_seconds": round(time.time() - entry.parked_at()),
            "seconds_left": round(entry.expires_at() - time.time()),
            "disk_bytes": entry.size_bytes(),
        }
        for entry in parked.sweep(PARKED)
        if (record := entry.read()) and entry.data.exists()
    ]


def why_lost(key: str) -> str:
    """Return nothing if a server could restore this session."""
    entry = parked.Entry(PARKED, key)
    if entry.is_busy:
        return ""
    if loss := entry.why_lost() if entry.exists() else parked.UNKNOWN:
        entry.delete()
    return loss


def delete_parked(key: str) -> None:
    parked.Entry(PARKED, key).delete()


def _living() -> dict[int, Process]:
    every = _processes.every()
    servers = filter(serving.is_alive, serving.records())
    return {each.pid: each for record in servers for each in serving.sessions_of(record, every)}


def end_session(number: int) -> None:
    if process := _living().get(number):
        _end([process])
        return
    for entry in parked.entries(PARKED):
        if (record := entry.read()) and record.process == number:
            entry.delete()
            return
    raise CannotDeploy(f"There is no session {number}.", "--status lists them.")


def end_all_sessions() -> None:
    _end(list(_living().values()))


def _end(sessions: list[Process]) -> None:
    """SIGTERM would park them."""
    for sent in (signal.SIGUSR1, signal.SIGKILL):
        for session in sessions:
            _processes.send(session, sent)
        deadline = time.monotonic() + serving.STOP_SECONDS
        while any(_processes.find(each.pid) for each in sessions) and time.monotonic() < deadline:
            time.sleep(0.02)
