"""`outboard workspace`: containers with leased GPUs."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from outboard.cli.lease import For, GpuMemory, Mig, Wait, part_of, seconds_of
from outboard.cli.output import AsJson, as_usage_error, say, show, show_json
from outboard.gpus import survey
from outboard.leases import client, mounts, protocol, workspaces
from outboard.leases.engine import Container
from outboard.leases.workspaces import Workspace
from outboard.remote import builds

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
Image = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="By default, PyTorch's own, in the build for these GPUs."),
]
Ports = Annotated[
    list[str] | None,
    typer.Option("--port", metavar="[HOST:]PORT", help="Offer this port on loopback. Repeatable."),
]
Mounts = Annotated[
    list[str] | None,
    typer.Option(
        "--mount",
        metavar="PATH[:INSIDE][:rw]",
        help="Show this folder, read-only unless rw. Repeatable.",
    ),
]
Folder = Annotated[Path | None, typer.Option(help="Its /workspace. By default, ~/workspace/NAME.")]


def _default_image() -> str:
    """The image with no tag is years old, and has no kernels for new GPUs."""
    machine, version = survey.read(), importlib.metadata.version("torch")
    cards = [gpu.capability for gpu in machine.gpus if gpu.capability]
    return builds.image_for(version, machine.driver or "999", cards, platform.machine())


def _changes(
    ports: list[str] | None, folders: list[str] | None, memory: str | None, mig: str | None
) -> dict[str, Any]:
    """Each is remembered. Giving one empty drops it."""
    changes = part_of(memory, mig) if (memory, mig) != (None, None) else {}
    if max(len(ports or ()), len(folders or ())) > mounts.MAX_OF_EACH:
        raise typer.BadParameter(f"give at most {mounts.MAX_OF_EACH} ports, and as many mounts.")
    with as_usage_error():
        if ports:
            changes["ports"] = tuple(map(mounts.parse_port, filter(None, ports)))
        if folders:
            changes["mounts"] = tuple(map(mounts.parse_mount, filter(None, folders)))
    return changes


def _announce(name: str, started: Container) -> None:
    show(
        f"{name} runs with {len(started.gpus)} GPU(s). Enter it with: outboard workspace run {name}"
    )


@workspace.command()
def create(
    name: Name,
    num_gpus: NumGpus = None,
    image: Image = None,
    folder: Folder = None,
    gpu_memory: GpuMemory = None,
    mig: Mig = None,
    ports: Ports = None,
    folders: Mounts = None,
) -> None:
    """Make a workspace. It takes no GPU until it starts."""
    space, changes = Workspace(name, say), _changes(ports, folders, gpu_memory, mig)
    with space.locked():
        space.create(num_gpus, image or _default_image(), folder)
        space.change(changes)
    show(f"Made {name}. Its files are in {space.spec().folder}.")


@workspace.command()
def deploy(
    name: Name,
    num_gpus: NumGpus = None,
    image: Image = None,
    folder: Folder = None,
    gpu_memory: GpuMemory = None,
    mig: Mig = None,
    ports: Ports = None,
    folders: Mounts = None,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Make a workspace if it is new, and start it."""
    space, seconds = Workspace(name, say), seconds_of(length)
    changes = _changes(ports, folders, gpu_memory, mig)
    with space.locked():
        _announce(
            name, space.deploy(num_gpus, image, _default_image, folder, changes, wait, seconds)
        )


@workspace.command()
def start(
    name: Name,
    num_gpus: NumGpus = None,
    gpu_memory: GpuMemory = None,
    mig: Mig = None,
    ports: Ports = None,
    folders: Mounts = None,
    wait: Wait = False,
    length: For = None,
) -> None:
    """Lease GPUs and start it. Another --num-gpus restarts one that runs."""
    space = Workspace(name, say)
    with space.locked():
        space.change(_changes(ports, folders, gpu_memory, mig))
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
    gpu_memory: GpuMemory = None,
    mig: Mig = None,
    ports: Ports = None,
    folders: Mounts = None,
    wait: Wait = False,
    length: For = None,
    as_root: Annotated[
        bool, typer.Option("--root", help="Be its root, to install into its system folders.")
    ] = False,
) -> None:
    """Open a shell in it, or run a command. It is started if need be, and goes on afterwards."""
    space = Workspace(name, say)
    with space.locked():
        space.change(_changes(ports, folders, gpu_memory, mig))
        started = space.start(num_gpus, wait, seconds_of(length))
    raise typer.Exit(space.enter(started, command or [], as_root))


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
