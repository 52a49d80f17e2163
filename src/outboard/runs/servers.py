"""A server for a task that runs here. Each way yields the variables that lead a program to it."""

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
from outboard.runs.task import Batch, Gpus, Here
from outboard.wire.address import parse_address
from outboard.wire.handshake import TEST_MODE

_SERVER_EXIT_SECONDS = 10


def serving(
    gpus: Gpus, place: Here, say: Say, program: str = ""
) -> contextlib.AbstractContextManager[dict[str, str]]:
    setting = settings.SHIM_SERVER if place.is_for_shim else settings.OPSERVER
    if isinstance(gpus.source, Target) and gpus.batch:
        return _tunnel_to_job(gpus.source, gpus.batch, program, say)
    if isinstance(gpus.source, Target):
        return tunnel_to(dataclasses.replace(gpus.source, is_for_shim=place.is_for_shim), say)
    if gpus.source is None:
        device, shim = ["serve-privately", *gpus.server_options()], ["shim", "serve", "--private"]
        return private_server(shim if place.is_for_shim else device, setting.name)
    # The shim's client reads no token file.
    token = {settings.TOKEN.name: find_token()} if place.is_for_shim else {}
    return contextlib.nullcontext({setting.name: gpus.source} | token)


def address_of(given: str | None, place: Here) -> str:
    """Only the shim has a server when none is given."""
    if not place.is_for_shim:
        return str(parse_address(given or "", "--server"))
    name = "--server" if given else settings.SHIM_SERVER.name
    return str(
        parse_address(given or settings.SHIM_SERVER.read(), name, settings.DEFAULT_SHIM_PORT)
    )


@contextlib.contextmanager
def tunnel_to(target: Target, say: Say) -> Iterator[dict[str, str]]:
    with contextlib.closing(Tunnel(target, say)) as tunnel:
        if tunnel.server.device == "cpu" and not target.is_for_shim:
            say(TEST_MODE)
        tunnel.keep_open()
        yield tunnel.variables


@contextlib.contextmanager
def _tunnel_to_job(
    target: Target, batch: Batch, program: str, say: Say
) -> Iterator[dict[str, str]]:
    from outboard.runs.job_tunnel import JobTunnel  # Other runs start sooner without it.

    with contextlib.closing(JobTunnel(target, batch, program, say)) as tunnel:
        if tunnel.is_test_mode:
            say(TEST_MODE)
        yield tunnel.variables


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


def alias_variables(gpus: int) -> dict[str, str]:
    """Return the variables under which a program sees this many of the server's GPUs as cuda."""
    variables = {settings.CUDA_ALIAS.name: str(gpus), **(settings.startup_path() if gpus else {})}
    if settings.GPU_MASK in os.environ:
        variables[settings.INHERITED_MASK.name] = os.environ[settings.GPU_MASK]
    return variables
