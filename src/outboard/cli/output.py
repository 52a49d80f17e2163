"""What the commands print. Messages go to stderr: stdout is the program's, or is read by one."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated

import msgspec
import typer

from outboard.errors import BadSetting, CannotDeploy, printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # A server goes on serving when its terminal is gone.
        sys.stderr.write(f"outboard: {printable(text)}\n")
        sys.stderr.flush()


def show(text: str) -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def show_json(record: object) -> None:
    print(json.dumps(msgspec.to_builtins(record), indent=2), flush=True)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Give a mistake in an argument the exit code 2."""
    try:
        yield
    except BadSetting as error:
        raise typer.BadParameter(str(error)) from None


def confirm_loss(losses: list[str], is_forced: bool) -> None:
    """Raise unless the user agrees. With nobody to ask, that is a no."""
    for loss in losses:
        say(loss)
    with contextlib.suppress(typer.Abort):
        if not losses or is_forced or typer.confirm("Go on, and lose that work?", err=True):
            return
    raise CannotDeploy("Nothing was stopped or removed.", "Wait or fetch first, or add --force.")


def numbered(steps: tuple[str, ...]) -> list[str]:
    return (
        ["", "What to do:", *(f"  {n}. {step}" for n, step in enumerate(steps, 1))] if steps else []
    )
