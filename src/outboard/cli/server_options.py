"""The options of every command that can start a device's server."""

import re
from typing import Annotated

import typer

from outboard.cli.output import as_usage_error
from outboard.units import parse_seconds
from outboard.wire.plans import MAX_DEVICES

DEVICE_HELP = "cuda for all visible GPUs, cuda:N for one, or cpu for a test mode with no GPU."


def check_device(text: str | None) -> str | None:
    name = text and text.strip().lower()
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise typer.BadParameter(f"it is {name[:40]!r}. Use cuda, cuda:N or cpu.")
    return name


def _check_keep(text: str | None) -> str | None:
    """Return it in seconds. An empty one means the host's own default."""
    with as_usage_error():
        return text and f"{parse_seconds(text):.6f}"


Devices = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_DEVICES, help="Offer this many devices. The CPU can be several."),
]
Keep = Annotated[
    str | None,
    typer.Option(
        callback=_check_keep,
        metavar="LENGTH",
        help="How long to keep a parked session, such as 3d. 0 parks none.  [default: 24h]",
    ),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="Add the custom operations of this module or .py file."
    ),
]
