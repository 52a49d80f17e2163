"""Run a program, or a remote user's server, under a lease."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from outboard.gpus import allocation
from outboard.leases import client, protocol
from outboard.process.foreground import run_program
from outboard.process.threads import start_thread
from outboard.remote.agent.base import NOTE
from outboard.runs.unused import end_when_unused


def run_leased(
    command: list[str],
    gpus: int,
    say: client.Say,
    on_grant: Callable[[], object] = lambda: None,
    **request: Any,
) -> int:
    """`request` has further fields of `protocol.Acquire`."""
    with (
        client.leasing(gpus, say, **request) as granted,
        client.watching(granted, say) as start_watching,
    ):
        on_grant()
        return run_program(
            command,
            {allocation.MASK: ",".join(granted.gpus), allocation.LEASE: str(granted.id)},
            say,
            on_start=lambda _: start_watching(),
            # The program is the holder before it runs, so killing this process frees nothing.
            before_exec=lambda pid: client.ask(protocol.Bind(granted.id, pid)),
        )


def run_leased_server(command: list[str], users_file: Path, gpus: int, **request: Any) -> int:
    """Run the server of one `outboard run --host`, until nobody uses it."""
    start_thread(lambda: end_when_unused(users_file))
    return run_leased(command, gpus, _tell_remote_user, kind="remote", **request)


def _tell_remote_user(line: str) -> None:
    print(NOTE + " ".join(line.split()), flush=True)
