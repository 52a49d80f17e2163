"""`outboard explain`: say why a job failed, from its log."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import AsJson, as_usage_error, numbered, say, show, show_json
from outboard.explain.explanations import Explanation, explain_files
from outboard.explain.logs import STDIN


def explain(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Logs, or folders of them. - or none is stdin."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say why a job failed, from its log. The exit code is 1 if a cause is found."""
    if not files and sys.stdin.isatty():
        raise typer.BadParameter(
            "name a log, or pipe one in: python train.py 2>&1 | outboard explain"
        )
    diagnosis = read_logs(files or [STDIN])
    if as_json:
        show_json(diagnosis)
    else:
        show(render(diagnosis))
    raise typer.Exit(1 if diagnosis.cause else 0)


def read_logs(files: list[Path]) -> Explanation:
    with as_usage_error():  # The exit code 1 would say that a cause was found.
        return explain_files(files, say)


def render(diagnosis: Explanation) -> str:
    lines = [f"{diagnosis.cause}: {diagnosis.summary}" if diagnosis.cause else diagnosis.summary]
    if diagnosis.line:
        file = "" if diagnosis.file == str(STDIN) else f" of {diagnosis.file}"
        rank = "" if diagnosis.rank is None else f", rank {diagnosis.rank}"
        quoted = (diagnosis.traceback or diagnosis.text or "").splitlines()
        lines += ["", f"Line {diagnosis.line}{file}{rank}:", *(f"  {line}" for line in quoted)]
    return "\n".join(lines + numbered(diagnosis.remedies))
