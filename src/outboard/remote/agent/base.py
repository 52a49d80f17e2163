"""The agent's folders, its records, and its way of speaking."""

import json
import os
from pathlib import Path
from typing import Any

from outboard import stored

MARK = "@outboard-agent@"  # Starts each message, which login scripts may surround with their own.
NOTE = "NOTE "  # Starts a line of a leased server's output that is for its user.
# Keys may be added within a version. A new one would shut out older runs when they reconnect.
FORMAT = stored.Format(json.loads, 64 << 10)

HOME = Path.home()
ROOT = Path(os.environ.get("XDG_DATA_HOME") or HOME / ".local/share") / "outboard" / "deploy"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or HOME / ".cache") / "outboard"
TOKEN = Path(os.environ.get("XDG_CONFIG_HOME") or HOME / ".config") / "outboard" / "token.toml"
LOG = HOME / "opserver.log"
NODE = os.uname().nodename  # Hosts of one cluster share a home, and so an environment.


def tell(kind: str, value: Any) -> None:
    print(MARK + json.dumps([kind, value]), flush=True)


def read_record(path: Path) -> dict[str, Any]:
    """A record that is missing or damaged is empty: deploying again makes it good."""
    try:
        return FORMAT.read(path, dict)
    except stored.Unreadable:
        if path.exists():
            path.open("rb").close()  # One that cannot even be opened may be a running server's.
        return {}


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stored.write(path, json.dumps({**record, "version": FORMAT.version}).encode())
