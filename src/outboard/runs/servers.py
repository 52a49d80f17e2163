"""The three ways to a server. Each yields the variables that lead a program there."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator

from outboard import settings
from outboard.credentials import find_token, new_token
from outboard.errors import CannotRun
from outboard.remote.sockets import SocketFolder
from outboard.remote.target import Say, Target
from outboard.remote.tunnel import Tunnel
from outboard.wire.address import parse_address
from outboard.wire.handshake import TEST_MODE

_SERVER_EXIT_SECONDS = 10


@contextlib.contextmanager
def tunnel_to(target: Target, say: Say) -> Iterator[dict[str, str]]:
    with contextlib.closing(Tunnel(target, say)) as tunnel:
        if tunnel.server.device == "cpu" and not target.is_for_shim:
            say(TEST_MODE)
        tunnel.keep_open()
        yield tunnel.variables


def running_server(text: str) -> contextlib.AbstractContextManager[dict[str, str]]:
    return contextlib.nullcontext({settings.OPSERVER.name: str(parse_address(text, "--server"))})


@contextlib.contextmanager
def private_server(
    arguments: list[str], variable: str = settings.OPSERVER.name
) -> Iterator[dict[str, str]]:
    """Yield the variables that lead to a new server, which ends when this process does."""
    secret, folder = {settings.TOKEN.name: new_token()}, SocketFolder()
    # -P keeps the user's own files, such as a random.py, out of the server's imports.
    command = [sys.executable, "-P", "-m", "outboard"]
    server = subprocess.Popen(
        [*command, *arguments, f"--socket={folder.socket('server').path}"],
        env=os.environ | secret,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is the program's, which may still want to save its work.
    )
    assert server.stdin and server.stdout
    address = None
    try:
        lines = (line.decode(errors="replace").split() for line in server.stdout)
        address = next((words[1] for words in lines if words[:1] == ["LISTENING"]), None)
        if address is None:
            raise CannotRun("The local server did not start.", "Its reason is above.")
        yield secret | {variable: address}
    finally:
        if address is None:
            server.kill()
        try:
            server.communicate(timeout=_SERVER_EXIT_SECONDS)  # Closes its stdin.
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        folder.close()


def for_the_shim(
    target: Target | None, local: bool, server: str | None, say: Say
) -> contextlib.AbstractContextManager[dict[str, str]]:
    name = settings.SHIM_SERVER.name
    if target:
        return tunnel_to(dataclasses.replace(target, is_for_shim=True), say)
    if local:
        return private_server(["shim", "serve", "--private"], name)
    address = parse_address(
        server or settings.SHIM_SERVER.read(),
        "--server" if server else name,
        settings.DEFAULT_SHIM_PORT,
    )
    return contextlib.nullcontext({name: str(address), settings.TOKEN.name: find_token()})


def alias_variables(gpus: int) -> dict[str, str]:
    """Return the variables under which a program sees this many of the server's GPUs as cuda."""
    variables = {settings.CUDA_ALIAS.name: str(gpus), **(settings.startup_path() if gpus else {})}
    if settings.GPU_MASK in os.environ:
        variables[settings.INHERITED_MASK.name] = os.environ[settings.GPU_MASK]
    return variables
