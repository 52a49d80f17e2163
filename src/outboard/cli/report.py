"""`outboard report`: write a problem report to share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.explain import read_logs
from outboard.cli.output import AsJson, say, show, show_json
from outboard.cli.programs import command_for
from outboard.diagnose.report.writing import ReportedRun, last_failure, write_report
from outboard.diagnose.watch.running import run_watched
from outboard.errors import BadSetting


def report(
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COMMAND]", help="Run this, and report on it.", show_default=False),
    ] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Report on this log.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this new file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a problem report, with secrets removed. It sends nothing anywhere.

    It is about the last failure under `outboard watch`, unless you give a command or a log.
    """
    if program and log:
        raise typer.BadParameter("give a command or --log, not both.")
    if output and output.exists():
        raise typer.BadParameter(f"{output} exists. Name a new file.")
    if program and len(program) == 1 and _is_a_log(Path(program[0])):
        log, program = Path(program[0]), None
    if program:
        run = run_watched(command_for(program), {}, say, outputs=(2, 2)).run
    else:
        run = ReportedRun(diagnosis=read_logs([log])) if log else last_failure()
    text = write_report(run)
    if output:
        try:
            output.write_text(text, encoding="utf-8")
        except OSError as error:
            show(text)
            raise BadSetting(
                f"Cannot write {output}: {error.strerror}.", "The report is above."
            ) from None
    if as_json:
        show_json({"markdown": text})
    elif not output:
        show(text.rstrip())
    say("Read it before you share it: an error's own words can tell of your work.")


def _is_a_log(path: Path) -> bool:
    return path.is_file() and path.suffix != ".py" and not os.access(path, os.X_OK)
