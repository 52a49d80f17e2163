"""`outboard workspace`: containers with leased GPUs."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from outboard.cli.lease import For, Wait, seconds_of
from outboard.cli.output import AsJson, say, show, show_json
from outboard.errors import OutboardError
from outboard.leases import client, protocol, workspaces
from outboard.leases.engine import Container, Engine
from outboard.leases.workspaces import DEFAULT_IMAGE, Workspace
from outboard.process.foreground import run_program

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
_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]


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
        space.create(1 if num_gpus is None else num_gpus, image or DEFAULT_IMAGE, folder)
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
        is_new = not space.exists
        if (
            is_new
            or image not in (None, space.spec().image)
            or (folder and str(folder.absolute()) != space.spec().folder)
        ):
            space.create(1 if num_gpus is None else num_gpus, image or DEFAULT_IMAGE, folder)
        try:
            _announce(name, space.start(num_gpus, wait, seconds))
        except BaseException:
            with contextlib.suppress(OutboardError):
                if is_new:
                    space.retire()
            raise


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
    flags = "-it" if sys.stdin.isatty() and sys.stdout.isatty() else "-i"
    entering = [space.engine.program, "exec", flags, started.id, *(command or _SHELL)]
    lease = workspaces.lease_of(name, client.ask(protocol.Look())) if started.gpus else None
    with (
        client.minding(lease, say)
        if lease
        else contextlib.nullcontext(lambda: None) as start_minding
    ):
        raise typer.Exit(run_program(entering, {}, on_start=lambda _: start_minding()))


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
    rows, seen = [], client.ask(protocol.Look(is_fresh=True))
    client.warn_of(seen, say)
    containers = Engine().containers() if workspaces.names() else {}
    for name in workspaces.names():
        spec, lease = Workspace(name, say).spec(), workspaces.lease_of(name, seen)
        state = "running" if name in containers and containers[name].pid else "stopped"
        rows.append(
            {
                "name": name,
                "state": state,
                "num_gpus": spec.num_gpus,
                "lease": lease and lease.id,
                "image": spec.image,
                "folder": spec.folder,
            }
        )
    if as_json:
        show_json({"workspaces": rows})
    else:
        show(
            "\n".join(
                "{name}  {state}  {num_gpus} GPU(s)  {image}  {folder}".format(**row)
                for row in rows
            )
            or "You have none."
        )
    for alert in workspaces.disagreements(seen)[0]:
        say(alert)
