"""`outboard serve`, and the private server behind `outboard run --local`."""

import dataclasses
import gc
import ipaddress
import os
import re
import socket
import sys
import time
from typing import Annotated, Any

import typer

from outboard import settings
from outboard.cli.output import say
from outboard.diagnose.serving import working_first
from outboard.errors import CannotServe
from outboard.server import folders, ports
from outboard.wire import token
from outboard.wire.address import HostPort, SocketPath
from outboard.wire.plans import MAX_DEVICES

MAX_SESSIONS = 64
DEVICE_HELP = "cuda for all visible GPUs, cuda:N for one, or cpu for a test mode with no GPU."
TEST_MODE = "CPU test mode: operations run on the server's CPU, not on a GPU."


def _check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1, such as 0.5.")
    return value


def check_device(text: str | None) -> str | None:
    name = text and text.strip().lower()
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise typer.BadParameter(f"it is {name[:40]!r}. Use cuda, cuda:N or cpu.")
    return name


Devices = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_DEVICES, help="Offer this many devices. The CPU can be several."),
]
OwnSocket = Annotated[str | None, typer.Option("--socket", hidden=True)]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="Add the custom operations of this module or .py file."
    ),
]


def _options(device: str, count: int | None, memory_fraction: float | None = None) -> Any:
    grace_seconds = settings.SESSION_GRACE.read()
    settings.TF32.read()  # A mistake in it stops the server now, and not each session later.
    os.environ.pop(settings.CUDA_ALIAS.name, None)  # Here, cuda is this machine's own.
    # A thread that spins between kernels holds the core that another needs to finish its share.
    # OpenMP reads this as torch loads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    folders.keep_files_private()
    if device == "cuda":
        variables, notes = working_first()
        os.environ.update(variables)
        for note in notes:
            say(f"Passing over {note}")
    gc.disable()  # Importing torch makes little garbage, and looking for it delays the start.
    from outboard.server.listener import probe
    from outboard.server.session import process

    gc.freeze()
    gc.enable()
    return process.Options(device, probe.probe(device, count), grace_seconds, memory_fraction)


def _names(options: Any) -> str:
    return ", ".join(gpu.name for gpu in options.facts.gpus)


def serve(
    device: Annotated[str, typer.Option(callback=check_device, help=DEVICE_HELP)] = "cuda",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")
    ] = settings.DEFAULT_PORT,
    bind: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    memory_fraction: Annotated[
        float | None,
        typer.Option(
            callback=_check_fraction, help="The share of the device's memory for each session."
        ),
    ] = None,
    max_sessions: Annotated[
        int, typer.Option(min=1, max=256, help="The most sessions at once, connected or not.")
    ] = MAX_SESSIONS,
    devices: Devices = None,
    imports: Imports = None,
    cache_gb: Annotated[
        float,
        typer.Option(min=0, max=1e6, help="Keep this much of the weights that are sent, on disk."),
    ] = 0,
    path: OwnSocket = None,
) -> None:
    """Offer this machine's GPU to programs that use the rgpu device."""
    try:
        options = _options(device, devices, memory_fraction)
    except CannotServe as error:
        raise CannotServe(str(error), "\nTo test without a GPU, use --device cpu.") from None
    from outboard.server.listener import accept
    from outboard.server.memory import upload_cache

    options = options.importing(imports or ())
    secret = token.ensure_token()
    if cache_gb > 0:
        cache = upload_cache.UploadCache(folders.uploads_for(secret), int(cache_gb * 1e9))
        options = dataclasses.replace(options, cache=cache)
    server = listen(bind, port, path)
    say(TEST_MODE if device == "cpu" else f"Serving {device}: {_names(options)}.")
    tell_of_access(server)
    accept.Listener(server, secret, options, max_sessions, _log).serve(lambda: announce(server))


def serve_privately(
    device: Annotated[str | None, typer.Option()] = None,
    devices: Devices = None,
    gpus: int = 1,
    imports: Imports = None,
    path: OwnSocket = None,
) -> None:
    """Serve on a socket until stdin closes. With no device, take a GPU if one works."""
    try:
        options = _options(device or "cuda", devices or (gpus if device == "cpu" else None))
    except CannotServe as error:
        if device:
            raise
        say(f"No usable GPU. {error}")
        options = _options("cpu", devices or gpus)
    from outboard.server.listener import accept

    say(TEST_MODE if options.device == "cpu" else f"Using this machine's {_names(options)}.")
    options = options.importing(imports or ())
    server = listen("127.0.0.1", 0, path)
    accept.Listener(server, token.ensure_token(), options, MAX_SESSIONS, _log_output).serve(
        lambda: announce(server), until_closed=sys.stdin.fileno()
    )


def listen(host: str, port: int, path: str | None) -> socket.socket:
    return ports.bind(SocketPath(path) if path else HostPort(host.strip().strip("[]"), port))


def announce(server: socket.socket) -> None:
    print(f"LISTENING {ports.address_of(server)}", flush=True)


def _log(line: str, is_output: bool) -> None:
    say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {' '.join(line.split())}")


def _log_output(line: str, is_output: bool) -> None:
    """A private server shares the program's terminal, and passes on only its kernels' warnings."""
    if is_output:
        say(line)


def tell_of_access(server: socket.socket) -> None:
    if server.family == socket.AF_UNIX:
        return
    say(f"The token is in {settings.TOKEN.name if settings.TOKEN.read() else token.token_path()}.")
    if not ipaddress.ip_address(server.getsockname()[0]).is_loopback:
        say(
            "Warning: other machines can reach this port, and the link is not encrypted. Whoever "
            "is on its path can read it, and act as you here. Prefer the default address and an "
            "SSH tunnel."
        )
