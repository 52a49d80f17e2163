"""The command's entry points, and the one place where an error becomes text and an exit code."""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from outboard.cli.helping import polish
from outboard.cli.output import say
from outboard.errors import OutboardError

# Each is the function of that name in the module of that name. Only the one that runs is imported.
COMMANDS = {
    "run": "Run a program on a remote GPU.",
    "runs": "Follow, stop and fetch the runs that are on a host.",
    "deploy": "Install and start a server on a host, over SSH.",
    "serve": "Offer this machine's GPU to other machines' programs.",
    "explain": "Say why a job failed, from its log.",
    "doctor": "Test the GPU setup, and say what to fix.",
    "gpus": "Show which GPUs work, and who holds them.",
    "watch": "Run a command, and explain a failure or a stall.",
    "report": "Write a problem report, with secrets removed.",
    "profile": "Say where a training step's time goes.",
    "launch": "Start a script on every GPU of this machine or job.",
    "job": "Write, check and submit PBS and Slurm scripts.",
    "lease": "Run a command on free GPUs of a shared host.",
    "workspace": "Work in a container that has GPUs of its own.",
    "dashboard": "Show a shared host's GPUs, holders and queue.",
    "host": "Share this host's GPUs among its users.",
    "shim": "Serve, build and check the CUDA shim.",
}
# Other commands start these.
_PRIVATE = (
    "serve-privately",
    "doctor-node",
    "lease-server",
    "lease-run",
    "node-server",
    "node-run",
)
# Everything after the program's name is the program's own.
_TAKE_A_PROGRAM = ("run", "watch", "report", "profile", "launch", "lease")
_PLAIN: dict[str, Any] = {"add_completion": False, "rich_markup_mode": None}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(importlib.import_module("importlib.metadata").version("outboard"))
        raise typer.Exit


def outboard(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch on a GPU that is not in your machine, and find out why GPU jobs fail."""


def _load(name: str, arguments: Sequence[str] = ()) -> typer.Typer:
    """Import a command. `lease` is a group when its first argument names one of its own."""
    module = importlib.import_module(f"outboard.cli.{name.partition('-')[0]}")
    command = getattr(module, name.replace("-", "_"))
    if name == "lease" and arguments and arguments[0] in module.SUBCOMMANDS:
        command = module.leases
    app = typer.Typer(**_PLAIN)
    if isinstance(command, typer.Typer):
        app.add_typer(command, name=name)
    else:
        settings = {"allow_interspersed_args": name not in _TAKE_A_PROGRAM}
        app.command(name, context_settings=settings)(command)
    return app


def load_command(name: str, arguments: Sequence[str] = ()) -> Any:
    return polish(typer.main.get_group(_load(name, arguments)).commands[name], name)


class _LazyGroup(TyperGroup):
    """Lists every command by its summary, and imports only the one that runs."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in (*COMMANDS, *_PRIVATE):
            self.commands[args[0]] = load_command(args[0], args[1:])
        return super().resolve_command(ctx, args)


def _start(command: Any, name: str) -> None:
    try:
        command(prog_name=name)
    except OutboardError as error:
        say(str(error))
        sys.exit(1)


def main() -> None:
    app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, callback=outboard, **_PLAIN)
    for name, summary in COMMANDS.items():
        app.command(name, help=summary)(lambda: None)
    _start(polish(typer.main.get_command(app)), "outboard")


def opserver() -> None:
    _start(polish(typer.main.get_command(_load("serve")), "serve"), "rgpu-opserver")


def rgpu_run() -> None:
    _start(polish(typer.main.get_command(_load("run")), "run"), "rgpu-run")
