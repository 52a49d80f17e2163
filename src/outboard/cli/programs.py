"""The program that a command runs: a script, or any other command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

Program = Annotated[
    list[str],
    typer.Argument(
        metavar="SCRIPT",
        help="A .py file or, after --, any command; then its arguments.",
        show_default=False,
    ),
]


def command_for(program: list[str]) -> list[str]:
    if not program[0].endswith(".py"):
        return program
    if not Path(program[0]).is_file():
        raise typer.BadParameter(f"there is no script {program[0]!r} in {os.getcwd()}.")
    return [sys.executable, "--", *program]
