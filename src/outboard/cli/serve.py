"""`outboard serve`, and the private server behind `outboard run --local`."""

import functools
import ipaddress
import socket
import sys
import time
from typing import Annotated

import typer

from outboard import credentials, settings
from outboard.cli.output import say
from outboard.cli.server_options import DEVICE_HELP, Devices, Imports, Keep, check_device
from outboard.errors import CannotServe
from outboard.server import ports, starting
from outboard.wire.address import HostPort, SocketPath
from outboard.wire.handshake import TEST_MODE, DeviceFacts

OwnSocket = Annotated[str | None, typer.Option("--socket", hidden=True)]


def _check_fraction(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1, such as 0.5.")
    return value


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
    ] = starting.MAX_SESSIONS,
    devices: Devices = None,
    imports: Imports = None,
    cache_gb: Annotated[
        float,
        typer.Option(min=0, max=1e6, help="Keep this much of the weights that are sent, on disk."),
    ] = 0,
    keep: Keep = None,
    allow_kernels: Annotated[
        bool, typer.Option("--allow-kernels", help="Run the source of programs' Triton kernels.")
    ] = False,
    path: OwnSocket = None,
) -> None:
    """Offer this machine's GPU to programs that use the rgpu device."""
    keep_seconds = starting.keep_seconds(keep)
    try:
        options = starting.open_device(device, devices, say, memory_fraction)
    except CannotServe as error:
        raise CannotServe(str(error), "\nTo test without a GPU, use --device cpu.") from None
    options, token = starting.with_imports(options, imports or ()), credentials.ensure_token()
    options = starting.with_cache(options, token, int(cache_gb * 1e9))
    options = starting.with_kernels(starting.with_parking(options, keep_seconds), allow_kernels)
    server = listen(bind, port, path)
    say(TEST_MODE if device == "cpu" else f"Serving {device}: {_names(options.facts)}.")
    tell_of_access(server)
    starting.serve(server, token, options, max_sessions, log_with_time, lambda: announce(server))


def serve_privately(
    device: Annotated[str | None, typer.Option()] = None,
    devices: Devices = None,
    gpus: int = 1,
    imports: Imports = None,
    path: OwnSocket = None,
) -> None:
    """Serve on a socket until stdin closes. With no device, take a GPU if one works."""
    options = starting.open_any_device(device, devices, gpus, say)
    names = _names(options.facts)
    say(TEST_MODE if options.device == "cpu" else f"Using this machine's {names}.")
    options, token = starting.with_imports(options, imports or ()), credentials.ensure_token()
    options = starting.with_kernels(options, is_allowed=True)
    server = listen("127.0.0.1", 0, path)
    ready, limit = functools.partial(announce, server), starting.MAX_SESSIONS
    starting.serve(server, token, options, limit, log_output, ready, sys.stdin.fileno())


def _names(facts: DeviceFacts) -> str:
    return ", ".join(gpu.name for gpu in facts.gpus)


def listen(host: str, port: int, path: str | None) -> socket.socket:
    return ports.bind(SocketPath(path) if path else HostPort(host.strip().strip("[]"), port))


def announce(server: socket.socket) -> None:
    print(f"LISTENING {ports.address_of(server)}", flush=True)


def log_with_time(line: str, is_output: bool) -> None:
    say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {' '.join(line.split())}")


def log_output(line: str, is_output: bool) -> None:
    """A private server shares the program's terminal, and passes on only its kernels' warnings."""
    if is_output:
        say(line)


def tell_of_access(server: socket.socket) -> None:
    if server.family == socket.AF_UNIX:
        return
    place = settings.TOKEN.name if settings.TOKEN.read() else credentials.token_path()
    say(f"The token is in {place}.")
    if not ipaddress.ip_address(server.getsockname()[0]).is_loopback:
        say(
            "Warning: other machines can reach this port, and the link is not encrypted. Whoever "
            "is on its path can read it, and act as you here. Prefer the default address and an "
            "SSH tunnel."
        )
