"""The agent's folders, its records, and its way of speaking."""

import json
import os
from pathlib import Path
from typing import Any

MARK = "@outboard-agent@"  # Starts each message, which login scripts may surround with their own.
NOTE = "NOTE "  # Starts a line of a leased server's output that is for its user.
# Keys may be added within a version. A new one would shut out older runs when they reconnect.
FORMAT_VERSION = 1
MAX_RECORD_BYTES = 64 << 10

HOME = Path.home()
ROOT = Path(os.environ.get("XDG_DATA_HOME") or HOME / ".local/share") / "outboard" / "deploy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or HOME / ".cache") / "outboard"
TOKEN = Path(os.environ.get("XDG_CONFIG_HOME") or HOME / ".config") / "outboard" / "token.toml"
LOG = HOME / "opserver.log"
NODE = os.uname().nodename  # Hosts of one cluster share a home, and so an environment.


class Problem(Exception):
    """Its arguments are the cause and the next step."""


def tell(kind: str, value: Any) -> None:
    print(MARK + json.dumps([kind, value]), flush=True)


def read_record(path: Path) -> dict[str, Any]:
    """A record that is missing or damaged is empty: deploying again makes it good."""
    try:
        with path.open("rb") as file:
            record = json.loads(file.read(MAX_RECORD_BYTES))
        version = int(record["version"])
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return {}
    if version > FORMAT_VERSION:
        raise Problem(
            f"{path} has format version {version}, and this outboard reads {FORMAT_VERSION}.",
            "Upgrade outboard on this machine.",
        )
    return dict(record)


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump({**record, "version": FORMAT_VERSION}, file)
    draft.replace(path)
