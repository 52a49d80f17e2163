"""A mask that a command sets for itself, as `env CUDA_VISIBLE_DEVICES=0 …` and `sh -c` can."""

import re
from collections.abc import Mapping
from pathlib import Path

from outboard.gpus.allocation import MASK, entries_of

_SETTING = re.compile(rf"""(?<![^\s;&|(]){MASK}=(["']?)([\w,-]*)\1(?![^\s;&|)])""")


def in_command(command: list[str]) -> dict[str, str]:
    """Several different ones are for several programs, and are left alone."""
    masks = {found[2] for word in command for found in _SETTING.finditer(word)}
    return {MASK: masks.pop()} if len(masks) == 1 else {}


def replaced(command: list[str], variables: Mapping[str, str]) -> list[str]:
    if not in_command(command):
        return command
    return [_SETTING.sub(f"{MASK}={variables[MASK]}", word) for word in command]


def strayed(folder: Path, variables: Mapping[str, str]) -> str | None:
    """Return a mask that a process ended with, if it names a GPU that the job was not given."""
    given = set(entries_of(variables.get(MASK, "")))
    noted = (path.read_text(errors="replace") for path in folder.glob("*.mask"))
    return next((mask for mask in noted if given and not set(entries_of(mask)) <= given), None)
