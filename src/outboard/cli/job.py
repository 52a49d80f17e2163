"""`outboard job`: write, check and submit job scripts, and say why a job waits or failed."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli import explain
from outboard.cli.job_options import (
    Account,
    Cpus,
    Directives,
    GpusPerNode,
    GpuType,
    Modules,
    Nodes,
    Qos,
    QueueName,
    Ram,
    Requeue,
    SiteName,
    Time,
)
from outboard.cli.output import AsJson, say, show, show_json
from outboard.cli.programs import Program
from outboard.errors import BadSetting, SchedulerFailed
from outboard.explain.explanations import explain_text
from outboard.schedulers import queue, sites
from outboard.schedulers.asking import scheduler_here
from outboard.schedulers.checking import check_script
from outboard.schedulers.findings import Review
from outboard.schedulers.reading import read_script
from outboard.schedulers.request import Request
from outboard.schedulers.writing import cores_for_rank, write_script
from outboard.units import parse_duration, parse_size

job = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Write, check and submit PBS and Slurm scripts.",
)
ScriptFile = Annotated[Path, typer.Argument(metavar="FILE")]


def _site(name: str | None) -> sites.Site | None:
    return sites.load(name) if name else sites.find_site(os.environ)


@job.command(context_settings={"allow_interspersed_args": False})
def new(
    context: typer.Context,
    program: Program,
    site_name: SiteName = None,
    nodes: Nodes = None,
    gpus_per_node: GpusPerNode = None,
    time: Time = None,
    account: Account = None,
    queue_name: QueueName = None,
    ram: Ram = None,
    cpus: Cpus = None,
    gpu_type: GpuType = None,
    qos: Qos = None,
    array: Annotated[
        str | None, typer.Option(metavar="RANGE", help="Make an array of jobs, such as 0-9.")
    ] = None,
    requeue: Requeue = None,
    directives: Directives = None,
    name: Annotated[str | None, typer.Option(help="The job's name.")] = None,
    modules: Modules = None,
    conda: Annotated[
        str | None, typer.Option(metavar="ENV", help="Activate this conda environment.")
    ] = None,
    venv: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Activate this virtual environment.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this new file.")
    ] = None,
) -> None:
    """Write a job script. Its options come first: what follows the program is the program's."""
    own = {"--", *(flag for each in context.command.params for flag in each.opts)} - {"program"}
    if alike := [word for word in program[1:] if word.partition("=")[0] in own]:
        say(
            f"{alike[0]} follows {program[0]}, and so goes to it. The job's own options come first."
        )
    if conda and venv:
        raise typer.BadParameter("give --conda or --venv, not both.")
    if program[0].endswith(".py") and not Path(program[0]).is_file():
        say(f"Warning: there is no {program[0]} in this folder, where the job will start.")
    site = _site(site_name) or _site(scheduler_here())
    if site is None:
        raise typer.BadParameter(
            "no scheduler is here. Name the cluster's kind: --site slurm, pbs or derecho."
        )
    known_as = (
        os.path.abspath(site_name) if site_name and site_name.endswith(".toml") else site.name
    )
    request = Request(
        nodes or 1,
        gpus_per_node or site.gpus_per_node or 1,
        parse_duration(time or "1h"),
        account,
        queue_name,
        parse_size(ram) if ram else None,
        cpus,
        gpu_type,
        qos,
        array,
        requeue,
        tuple(directives or ()),
    )
    request = dataclasses.replace(request, cores_per_rank=cpus or cores_for_rank(site, request))
    data = os.fsencode(
        write_script(site, known_as, request, program, name, modules or (), conda, venv)
    )
    if not request.cores_per_rank:
        say("No node that fits is known here, so each rank gets one core. --cpus gives more.")
    if output is None:
        show(os.fsdecode(data).rstrip()) if sys.stdout.isatty() else sys.stdout.buffer.write(data)
        return
    try:
        with output.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise BadSetting(f"Cannot write {output}: {error.strerror}.", "Name a new file.") from None
    say(f"Wrote {output}. Submit it with: outboard job submit {output}")


def _render(file: Path, review: Review) -> str:
    found = [("", each) for each in review.mistakes] + [("Note: ", each) for each in review.notes]
    return "\n".join(
        f"{file}:{each.line or 1}: {kind}{each.problem} ({each.id})\n    {each.remedy}"
        for kind, each in found
    )


@job.command()
def check(file: ScriptFile, site_name: SiteName = None, as_json: AsJson = False) -> None:
    """Find mistakes in a script, without running it. Exit with 1 if there are any."""
    review = check_script(read_script(file), _site(site_name), file)
    if as_json:
        show_json(review)
    else:
        verdict = "" if review.mistakes else "None of the usual mistakes is in it."
        show("\n".join(filter(None, (_render(file, review), verdict))))
    raise typer.Exit(1 if review.mistakes else 0)


@job.command()
def submit(
    file: ScriptFile,
    site_name: SiteName = None,
    force: Annotated[bool, typer.Option("--force", help="Submit it even with a mistake.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a script, submit it, and print the job's id."""
    script = read_script(file)
    review = check_script(script, _site(site_name), file)
    if text := _render(file, review):
        say(text)
    if review.mistakes and not force:
        raise BadSetting("The job was not submitted.", "Correct it, or add --force.")
    try:
        number = queue.submit(file, script.scheduler or scheduler_here() or "slurm")
    except SchedulerFailed as error:
        diagnosis = explain_text(str(error))
        say(explain.render(diagnosis) if diagnosis.cause else str(error))
        raise typer.Exit(1) from None
    show_json({"job": number}) if as_json else show(number)
    say(f"If it waits, ask: outboard job why {number}")


@job.command()
def why(number: Annotated[str, typer.Argument(metavar="JOBID")], as_json: AsJson = False) -> None:
    """Say why a job waits and what would start it sooner, or why it failed."""
    status = queue.why(number.strip())
    show_json(status) if as_json else show(render_status(status))


def render_status(status: queue.JobStatus) -> str:
    advice = f"\n{explain.render(status.diagnosis)}" if status.diagnosis else status.remedy
    return "\n".join(filter(None, [*queue.lines_of(status), advice]))
