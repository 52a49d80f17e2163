"""`outboard shim`: serve, build and check the CUDA shim."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from outboard import credentials
from outboard.cli.output import AsJson, say, show, show_json
from outboard.cli.programs import command_for
from outboard.cli.serve import (
    OwnSocket,
    announce,
    listen,
    log_output,
    log_with_time,
    tell_of_access,
)
from outboard.cli.ssh_options import target_of
from outboard.runs import servers
from outboard.runs.task import Gpus, Here
from outboard.server import folders
from outboard.settings import DEFAULT_SHIM_PORT
from outboard.shim import build as building
from outboard.shim import inspection, selftest
from outboard.shim.server import listener

shim = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run any CUDA 13 program on a remote GPU.",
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
    secret, server = credentials.ensure_token(), listen(bind, port, path)
    tell_of_access(server)
    log, until_closed = (log_output, sys.stdin.fileno()) if is_private else (log_with_time, None)
    with contextlib.ExitStack() as stack:
        modules = folders.shim_modules()
        if is_private:  # Its token is used once, so no later run could find them.
            modules = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        serving = listener.ShimListener(server, secret, log, modules)
        serving.serve(lambda: announce(server), until_closed)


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
    folder, place = building.build(say), Here(is_for_shim=True)
    target = None if host is None else target_of(host, gpus=1)
    source = target or (None if local else servers.address_of(server, place))
    with servers.serving(Gpus(source), place, say) as server_variables:
        code, found = inspection.run_and_inspect(command, server_variables, folder, as_json, say)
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
            f"The program imports calls that the shim lacks: {', '.join(found.missing_calls)}."
        ] * bool(found.missing_calls)
        show(
            "\n".join(
                [
                    *(lines or ["The program loaded no CUDA library."]),
                    *found.problems,
                    f"The program ended with exit code {code}.",
                ]
            )
        )
    raise typer.Exit(1 if code or found.problems or found.missing_calls else 0)
