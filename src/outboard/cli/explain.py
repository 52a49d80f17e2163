"""`outboard explain`: say why a job failed, from its log."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from outboard.cli.output import AsJson, numbered, say, show, show_json
from outboard.errors import BadSetting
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
    told = read_logs(files or [STDIN])
    if as_json:
        show_json(told)
    else:
        show(render(told))
    raise typer.Exit(1 if told.cause else 0)


def read_logs(files: list[Path]) -> Explanation:
    try:
        return explain_files(files, say)
    except BadSetting as error:  # Not 1, which says that a cause was found.
        raise typer.BadParameter(str(error)) from None


def render(told: Explanation) -> str:
    lines = [f"{told.cause}: {told.summary}" if told.cause else told.summary]
    if told.line:
        file = "" if told.file == str(STDIN) else f" of {told.file}"
        rank = "" if told.rank is None else f", rank {told.rank}"
        quoted = (told.traceback or told.text or "").splitlines()
        lines += ["", f"Line {told.line}{file}{rank}:", *(f"  {line}" for line in quoted)]
    return "\n".join(lines + numbered(told.remedies))
