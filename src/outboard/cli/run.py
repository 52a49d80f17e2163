"""`outboard run`: run a program against a server."""

from typing import Annotated

import typer

from outboard import settings
from outboard.cli.output import as_usage_error, say
from outboard.cli.programs import Program, command_for
from outboard.cli.serve import DEVICE_HELP, Devices, Imports, check_device
from outboard.cli.ssh_options import (
    Identity,
    IndexUrl,
    RemotePort,
    RemotePython,
    SshOptions,
    SshPort,
    Timeout,
    target_of,
)
from outboard.process.foreground import run_program
from outboard.runs import servers
from outboard.shim import build
from outboard.wire.plans import MAX_DEVICES


def run(
    program: Program,
    host: Annotated[
        str | None,
        typer.Option(metavar="[USER@]HOST", help="Use this SSH host, and deploy there if need be."),
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Start a private server on this machine.")
    ] = False,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use a server that is running.")
    ] = None,
    device: Annotated[str | None, typer.Option(callback=check_device, help=DEVICE_HELP)] = None,
    devices: Devices = None,
    imports: Imports = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_DEVICES, help="How many GPUs the program sees as cuda.  [default: 1]"
        ),
    ] = None,
    no_cuda_alias: Annotated[
        bool, typer.Option("--no-cuda-alias", help="Leave cuda as this machine's own.")
    ] = False,
    shim: Annotated[
        bool,
        typer.Option(
            "--shim",
            help="For a CUDA program that is not PyTorch: stand in for NVIDIA's libraries.",
        ),
    ] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Say at the end where the time went.")
    ] = False,
    lazy_reads: Annotated[
        bool, typer.Option("--lazy-reads", help="Let .item() wait only when its value is needed.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="With --host: queue for a lease, if no GPU is free.")
    ] = False,
    ssh_port: SshPort = None,
    identity: Identity = None,
    ssh_options: SshOptions = None,
    remote_port: RemotePort = None,
    remote_python: RemotePython = None,
    index_url: IndexUrl = None,
    timeout: Timeout = None,
) -> None:
    """Run a program whose cuda and rgpu devices are a server's GPU."""
    if local + (server is not None) + (host is not None) not in (1, 1 - shim):
        raise typer.BadParameter(
            "give one of --host HOST, --local or --server HOST:PORT, before the script."
        )
    for_ssh = (
        ssh_port,
        identity,
        ssh_options or None,
        remote_port,
        remote_python,
        index_url,
        timeout,
        wait or None,
    )
    mistakes = {
        "--shim offers the server's own GPUs, with no --device, --devices or --import.": shim
        and host is None
        and (device or devices or imports),
        "--lazy-reads is for PyTorch's .item(), and does nothing under --shim.": shim
        and lazy_reads,
        "--device goes with --host or --local: a running server has its device.": device
        and server is not None,
        "--devices and --import go with --local, or to `outboard serve`.": (devices or imports)
        and not local,
        "the options for SSH and deploying go with --host.": host is None
        and any(v is not None for v in for_ssh),
        "--gpus sets what cuda shows, and --no-cuda-alias turns that off.": gpus
        and no_cuda_alias
        and host is None,
    }
    for mistake, is_made in mistakes.items():
        if is_made:
            raise typer.BadParameter(mistake)
    command = command_for(program)
    variables = servers.alias_variables(0 if no_cuda_alias or shim else gpus or 1)
    variables |= {settings.STATS.name: "1"} if stats else {}
    variables |= {settings.LAZY_READS.name: "1"} if lazy_reads else {}
    target = None
    if host is not None:
        how = ssh_port, identity, tuple(ssh_options or ()), timeout, device, remote_port
        target = target_of(host, *how, remote_python, index_url, gpus=gpus or 1, wait=wait)
    if shim:
        variables |= build.variables_for(build.build(say))
        way = servers.for_the_shim(target, local, server, say)
    elif target:
        way = servers.tunnel_to(target, say)
    elif server is not None:
        with as_usage_error():
            way = servers.running_server(server)
    else:
        given = {"device": device, "devices": devices, "gpus": gpus}
        flags = [f"--{name}={value}" for name, value in given.items() if value]
        way = servers.private_server(
            ["serve-privately", *flags, *(f"--import={module}" for module in imports or ())]
        )
    with way as server_variables:
        raise typer.Exit(run_program(command, variables | server_variables, say))
