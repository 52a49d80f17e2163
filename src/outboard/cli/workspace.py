"""`outboard workspace`: containers with leased GPUs."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from outboard.cli.lease import For, Wait, seconds_of
from outboard.cli.output import AsJson, say, show, show_json
from outboard.leases import client, protocol, workspaces
from outboard.leases.engine import Container
from outboard.leases.workspaces import DEFAULT_IMAGE, Workspace

workspace = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Work in a container that has GPUs of its own.",
)
Name = Annotated[str, typer.Argument(metavar="NAME")]
NumGpus = Annotated[
    int | None,
    typer.Option(min=0, max=1024, help="How many GPUs. It is remembered, and starts at 1."),
]
Image = Annotated[str | None, typer.Option(help=f"By default, {DEFAULT_IMAGE}.")]
Folder = Annotated[Path | None, typer.Option(help="Its /workspace. By default, ~/workspace/NAME.")]


def _announce(name: str, started: Container) -> None:
    show(
        f"{name} runs with {len(started.gpus)} GPU(s). Enter it with: outboard workspace run {name}"
    )


@workspace.command()
def create(
    name: Name, num_gpus: NumGpus = None, image: Image = None, folder: Folder = None
) -> None:
    """Make a workspace. It takes no GPU until it starts."""
    space = Workspace(name, say)
    with space.locked():
        space.create(num_gpus, image, folder)
    show(f"Made {name}. Its files are in {space.spec().folder}.")


@workspace.command()
def deploy(
    name: Name,
    num_gpus: NumGpus = None,
    image: Image = None,
    folder: Folder = None,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Make a workspace if it is new, and start it."""
    space, seconds = Workspace(name, say), seconds_of(length)
    with space.locked():
        _announce(name, space.deploy(num_gpus, image, folder, wait, seconds))


@workspace.command()
def start(name: Name, num_gpus: NumGpus = None, wait: Wait = False, length: For = None) -> None:
    """Lease GPUs and start it. Another --num-gpus restarts one that runs."""
    space = Workspace(name, say)
    with space.locked():
        _announce(name, space.start(num_gpus, wait, seconds_of(length)))


class _TakesACommand(TyperCommand):
    """Options may follow the name. From the command's first word on, all is the command's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_values = {
            flag for each in self.params if not getattr(each, "is_flag", True) for flag in each.opts
        }
        own = args[: args.index("--")] if "--" in args else args
        plain = [
            at
            for at, word in enumerate(own)
            if not word.startswith("-") and (at == 0 or own[at - 1] not in with_values)
        ]
        marked = [*args[: plain[1]], "--", *args[plain[1] :]] if len(plain) > 1 else args
        return super().parse_args(ctx, marked)


@workspace.command(cls=_TakesACommand)
def run(
    name: Name,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND]")] = None,
    num_gpus: NumGpus = None,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Open a shell in it, or run a command. It is started if need be, and goes on afterwards."""
    space = Workspace(name, say)
    with space.locked():
        started = space.start(num_gpus, wait, seconds_of(length))
    raise typer.Exit(space.enter(started, command or []))


@workspace.command()
def stop(name: Name) -> None:
    """Stop it, and free its GPUs. Its files, and what is installed in it, stay."""
    space = Workspace(name, say)
    with space.locked():
        space.stop()
    show(f"Stopped {name}.")


@workspace.command()
def retire(name: Name) -> None:
    """Remove it, with what is installed in it. Its folder stays."""
    space = Workspace(name, say)
    with space.locked():
        folder = space.spec().folder
        space.retire()
    show(f"Retired {name}. Your files are still in {folder}.")


@workspace.command("list")
def list_workspaces(as_json: AsJson = False) -> None:
    """Show your workspaces."""
    seen = client.ask(protocol.Look(is_fresh=True))
    client.warn_of(seen, say)
    rows = workspaces.listing(seen, say)
    if as_json:
        show_json({"workspaces": rows})
    else:
        show(
            "\n".join(
                f"{row.name}  {row.state}  {row.num_gpus} GPU(s)  {row.image}  {row.folder}"
                for row in rows
            )
            or "You have none."
        )
    for alert in workspaces.disagreements(seen)[0]:
        say(alert)
