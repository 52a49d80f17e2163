"""A workspace's ports and further folders, as its user types them."""

import os
import re
from pathlib import Path, PurePosixPath

import msgspec

from outboard.errors import BadSetting

MAX_OF_EACH = 64


class Mount(msgspec.Struct, frozen=True):
    source: str
    target: str
    is_writable: bool = False


def check_path(path: str, option: str) -> None:
    if re.search('[,"]', path) or not path.isprintable():
        raise BadSetting(
            f"An engine cannot mount {path!r}.",
            f"Give {option} a path with no comma, quote or control code.",
        )


def parse_mount(text: str) -> Mount:
    *paths, last = text.split(":")
    mode = last.lower() if paths and last.lower() in ("ro", "rw") else ""
    paths += [] if mode else [last]
    source = Path(os.path.abspath(os.path.expanduser(paths[0])))
    target = os.path.normpath(paths[1]) if len(paths) > 1 else str(source)
    if len(paths) > 2 or not paths[0] or not PurePosixPath(target).is_absolute():
        raise BadSetting(
            f"{text[:80]!r} is not a mount.", "Write /data, /data:/in or /data:/in:rw."
        )
    if target in ("/", "/workspace"):
        raise BadSetting(f"A mount cannot take the place of {target}.", "Name a folder below it.")
    if not source.exists():
        raise BadSetting(f"There is no {source} to mount.", "Correct --mount.")
    for path in (str(source), target):
        check_path(path, "--mount")
    return Mount(str(source), target, mode == "rw")


def parse_port(text: str) -> tuple[int, int]:
    """Return the host's, and the one inside."""
    found = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", text.strip())
    ports = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not all(0 < port < 1 << 16 for port in ports):
        raise BadSetting(
            f"{text[:40]!r} is not a port.",
            "Write 8888, or 9000:8888 for another number on the host. It is always on loopback.",
        )
    return ports
