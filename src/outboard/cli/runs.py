"""`outboard runs`: look after the runs that `outboard run` started on a host or in a job."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import AsJson, confirm_loss, say, show, show_json
from outboard.cli.run import finish
from outboard.remote.agent.runs.records import ACTIVE
from outboard.runs import managing
from outboard.runs.project import Project
from outboard.runs.records import RunRecord
from outboard.units import duration_text, size_text

runs = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Look after the runs that `outboard run` started on a host or in a job.",
)
Name = Annotated[str, typer.Argument(metavar="NAME", help="As `outboard runs list` shows it.")]


@runs.command("list")
def list_runs(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None, as_json: AsJson = False
) -> None:
    """Show the runs that this machine has started, or one of them."""
    views = managing.survey([RunRecord.named(name)] if name else RunRecord.every(say), say)
    if as_json:
        return show_json({"runs": views})
    rows = [("NAME", "STATE", "HOST", "STARTED", "TOOK", "NOT FETCHED"), *map(_row, views)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    reasons = [f"{view['name']}: {view['why']}" for view in views if view["why"]]
    show("\n".join([*lines, *reasons]) if views else "There are no runs.")


def _row(view: managing.View) -> tuple[str, ...]:
    code, count = view["exit_code"], view["unfetched_files"]
    end = time.time() if view["state"] in ACTIVE else view["ended"]
    return (
        view["name"],
        view["state"] + ("" if code is None else f", exit code {code}"),
        view["host"],
        time.strftime("%b %d %H:%M", time.localtime(view["started"])),
        duration_text(end - view["started"]) if end else "n/a",
        f"{count:,} file(s), {size_text(view['unfetched_bytes'])}" if count else "",
    )


@runs.command()
def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print a run's output. Ctrl-C ends only this command."""
    raise typer.Exit(managing.logs(name, follow, say))


@runs.command()
def attach(name: Name) -> None:
    """Take a run up again, and end as it does: with its files and its exit code."""
    finish(managing.attach(name, say))


@runs.command()
def stop(name: Name) -> None:
    """End a run with SIGTERM, and 20 s later with SIGKILL. Its files are kept."""
    before, after = managing.stop(name, say)
    did = "has been stopped" if before["state"] in ACTIVE else "had ended already"
    files = f" To get its files: outboard runs fetch {after['name']}" * ("is_server" not in after)
    show(f"{after['name']} {did}.{files}")


@runs.command()
def resubmit(name: Name) -> None:
    """Submit a new job for a program on this machine whose job has ended."""
    show(f"Submitted job {managing.resubmit(name, say)}. The program goes on when that runs.")


@runs.command()
def fetch(
    name: Name,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH]...", help="Only these, however large.")
    ] = None,
    takes_all: Annotated[bool, typer.Option("--all", help="Take the large files too.")] = False,
) -> None:
    """Bring back the files that a run made or changed, into its project's folder."""
    project = Project(Path(RunRecord.named(name).root), ".", False)
    inside = [project.path_of(path) or os.path.normpath(path) for path in paths or ()]
    raise typer.Exit(0 if managing.fetch(name, inside, takes_all, say) else 1)


@runs.command()
def remove(
    name: Name,
    force: Annotated[bool, typer.Option("--force", help="Do not ask.")] = False,
) -> None:
    """Delete a run from its host, with its output and its files."""
    managing.remove(name, lambda losses: confirm_loss(losses, force), force, say)
    show(f"Removed {name}.")
