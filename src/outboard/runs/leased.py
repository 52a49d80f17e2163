"""Run a program, or a remote user's server, under a lease."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outboard import settings
from outboard.gpus import allocation
from outboard.leases import client, orphans, protocol
from outboard.process.foreground import run_program
from outboard.process.threads import start_thread
from outboard.remote.agent.base import NOTE
from outboard.runs.unused import end_when_unused

_DETACHING = ("tmux", "screen", "setsid")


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
        variables = {allocation.MASK: ",".join(granted.gpus), allocation.LEASE: str(granted.id)}
        if granted.gpu_memory_bytes:
            variables[settings.GPU_MEMORY.name] = str(granted.gpu_memory_bytes)

        def start(pid: int) -> None:
            start_watching()
            orphans.keep_reaping(pid)

        orphans.adopt()
        code = run_program(
            command,
            variables,
            say,
            on_start=start,
            # The program is the holder before it runs, so killing this process frees nothing.
            before_exec=lambda pid: client.ask(protocol.Bind(granted.id, pid)),
        )
        if os.path.basename(command[0]) in _DETACHING:
            say(
                "The lease ends with its command, and what that left running is stopped. To keep a "
                "job, put tmux, screen or nohup outside: tmux new 'outboard lease …'"
            )
        return code


def run_leased_server(command: list[str], users_file: Path, gpus: int, **request: Any) -> int:
    """Run the server of one `outboard run --host`, until nobody uses it."""
    start_thread(lambda: end_when_unused(users_file))
    return run_leased(command, gpus, _tell_remote_user, kind="remote", **request)


def _tell_remote_user(line: str) -> None:
    print(NOTE + " ".join(line.split()), flush=True)
