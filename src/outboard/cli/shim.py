"""`outboard shim`: serve, build and check the CUDA shim."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import AsJson, say, show, show_json
from outboard.cli.serve import OwnSocket, announce, listen, tell_of_access
from outboard.cli.ssh_options import target_of
from outboard.process.foreground import command_for, run_program
from outboard.runs import servers
from outboard.server import folders
from outboard.settings import DEFAULT_SHIM_PORT
from outboard.shim import build as building
from outboard.shim import inspection, selftest
from outboard.shim.server import listener
from outboard.wire import token

shim = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run CUDA programs that are not PyTorch on a remote GPU.",
)


@shim.command()
def serve(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.")
    ] = DEFAULT_SHIM_PORT,
    bind: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    is_private: Annotated[bool, typer.Option("--private", hidden=True)] = False,
    path: OwnSocket = None,
) -> None:
    """Offer this machine's GPUs to programs under `outboard run --shim`."""
    folders.keep_files_private()
    listener.check_driver()
    secret, server = token.ensure_token(), listen(bind, port, path)
    tell_of_access(server)
    announce(server)

    def log(line: str) -> None:
        if not is_private:
            say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}")

    listener.serve(server, secret, log, sys.stdin.fileno() if is_private else None)


@shim.command()
def build() -> None:
    """Compile the libraries, and print their folder."""
    show(str(building.build(say)))


@shim.command(context_settings={"allow_interspersed_args": False})
def check(
    program: Annotated[list[str] | None, typer.Argument(metavar="[-- PROGRAM]")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="[USER@]HOST", help="Use this SSH host.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Use this machine's GPU.")] = False,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="By default, RGPU_SERVER.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a program, and show which CUDA libraries it loaded. With none, run a self-test."""
    if local + (server is not None) + (host is not None) > 1:
        raise typer.BadParameter("give only one of --host, --local and --server.")
    command = command_for(program) if program else [sys.executable, "-P", selftest.__file__]
    folder, target = (
        building.build(say),
        None if host is None else target_of(host, gpus=1),
    )
    with (
        servers.for_the_shim(target, local, server) as leading_there,
        tempfile.NamedTemporaryFile() as log,
    ):
        variables = building.variables_for(folder) | leading_there | {"OUTBOARD_SHIM_LOG": log.name}
        code = run_program(command, variables, (2 if as_json else None, None))
        paths = [
            Path(line.decode(errors="replace"))
            for line in log.read(inspection.MAX_LOG_BYTES).splitlines()
        ]
    found = inspection.inspect(paths, folder)
    if as_json:
        show_json(
            {
                "exit_code": code,
                "libraries": found.libraries,
                "missing_calls": found.missing_calls,
                "problems": found.problems,
            }
        )
    else:
        lines = [f"{'shim' if each.is_shim else 'stock':9}{each.path}" for each in found.libraries]
        lines += [
            f"It imports calls that the shim lacks: {', '.join(found.missing_calls)}."
        ] * bool(found.missing_calls)
        show(
            "\n".join(
                [
                    *(lines or ["It loaded no CUDA library."]),
                    *found.problems,
                    f"It ended with exit code {code}.",
                ]
            )
        )
    raise typer.Exit(1 if code or found.problems or found.missing_calls else 0)
