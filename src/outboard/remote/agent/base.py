"""The agent's folders and records."""

import base64
import contextlib
import hmac
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from outboard import stored

NOTE = "NOTE "  # Starts a line of a leased server's output that is for its user.
# Keys may be added within a version. A new one would shut out older runs when they reconnect.
FORMAT = stored.Format(json.loads, 64 << 10)

# Where to look for a Python that is not on a command's PATH, as patterns for a shell or for glob.
PYTHON_PLACES = (
    "{root}/python",
    "{root}/pythons/*/bin/python",
    *(f"{{home}}/{name}/bin/python3" for name in ("miniconda3", "miniforge3", "anaconda3")),
    *("/opt/conda/bin/python3", "/usr/bin/python3"),
)

READ_SOURCE = "exec(eval(input()))"  # For `python -c`. It reads what `line_for` gives.
_LOADER = """
import sys, types
for name, source in sources.items():
    module = sys.modules[name] = types.ModuleType(name)
    module.__path__, module.__source__ = [], source
    exec(compile(source, name, "exec"), vars(module))
module."""

HOME = Path.home()
NODE = os.uname().nodename  # Hosts of one cluster share a home, and so an environment.


def _folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable, "").strip() or HOME / usual).absolute() / "outboard"


ROOT = _folder("XDG_DATA_HOME", ".local/share") / "deploy"
PARKED = ROOT.parent / "parked" / "deployed"
CACHE = _folder("XDG_CACHE_HOME", ".cache")
TOKEN = _folder("XDG_CONFIG_HOME", ".config") / "token.toml"
LOGS = (HOME / "opserver.log", ROOT / "opserver.log")  # The second is for a home that is full.


def line_for(sources: dict[str, str], call: str) -> bytes:
    """Return a line that loads these modules, and makes this call in the last."""
    packed = base64.b64encode(zlib.compress(f"sources = {sources!r}{_LOADER}{call}".encode()))
    return b"__import__('zlib').decompress(__import__('binascii').a2b_base64(%r))\n" % packed


def sources_to(module: str) -> dict[str, str]:
    """In the agent, return this module and those that came before it."""
    names = [name for name in sys.modules if name.startswith("outboard")]
    return {
        name: vars(sys.modules[name])["__source__"] for name in names[: names.index(module) + 1]
    }


def token_for_sockets(token: str) -> str:
    """With a token of its own, a socket's clients cannot be relayed to a port of this user's."""
    return hmac.new(token.encode(), b"socket", "sha256").hexdigest()


def log_path() -> Path:
    return LOGS[1] if LOGS[1].exists() else LOGS[0]


def link_to_python() -> None:
    """A later login may have no --remote-python, and no other Python that is new enough."""
    link = ROOT / "python"
    with contextlib.suppress(OSError):
        if not link.exists():
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.realpath(sys.executable))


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
