"""What a batch job runs for a laptop: a server, until its time is up or the laptop has gone."""

import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from outboard import settings, stored
from outboard.credentials import ensure_token
from outboard.process.foreground import run_program
from outboard.process.threads import start_thread
from outboard.remote.agent.base import FORMAT, token_for_sockets

_MARGIN_SECONDS = 15  # The laptop shows that it is there every few seconds.


def serve_in_job(
    folder: Path, command: list[str], on_warning: Callable[[], object], say: Callable[[str], None]
) -> int:
    listening = folder / "listening"
    listening.unlink(missing_ok=True)
    if _is_abandoned(folder):
        say("The laptop that asked for this job has gone.")
        return 0
    reader, writer = os.pipe()

    def announce(path: str) -> None:
        with open(reader, "rb") as lines:
            for line in lines:
                if line.startswith(b"LISTENING "):
                    node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
                    place = {"node": node, "socket": path, "python": sys.executable}
                    stored.write(
                        listening, json.dumps(place | {"version": FORMAT.version}).encode()
                    )

    def end_when_abandoned() -> None:
        while not _is_abandoned(folder):
            time.sleep(_MARGIN_SECONDS / 5)
        say("The laptop has gone, so the job ends.")
        os.kill(os.getpid(), signal.SIGTERM)

    def park(pid: int, number: int) -> bool:
        """Whatever the signal, the server parks its sessions and ends."""
        if number == signal.SIGUSR1:
            on_warning()
        if not stops:
            listening.unlink(missing_ok=True)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        stops.append(number)
        return True

    stops: list[int] = []
    variables = {settings.TOKEN.name: token_for_sockets(ensure_token())}
    variables |= dict.fromkeys((settings.DEPLOYED.name, settings.LEASED_SERVER.name), "1")
    with tempfile.TemporaryDirectory(prefix="outboard-", dir="/tmp") as private:
        start_thread(lambda: announce(f"{private}/socket"))
        start_thread(end_when_abandoned)
        try:
            command = [*command, f"--socket={private}/socket"]
            return run_program(command, variables, say, (writer, None), on_signal=park)
        finally:
            listening.unlink(missing_ok=True)


def _is_abandoned(folder: Path) -> bool:
    """Both times are the file server's, since the nodes' clocks may differ."""
    try:
        with (folder / "wanted").open("rb") as wanted:  # Opening it gets past NFS's cache.
            (folder / "now").touch()
            age = (folder / "now").stat().st_mtime - os.fstat(wanted.fileno()).st_mtime
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return age > settings.SESSION_GRACE.read() + _MARGIN_SECONDS
