"""Every environment variable that outboard reads: its name, type, default and meaning."""

import contextlib
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

from outboard.errors import BadSetting

T = TypeVar("T")

DEFAULT_PORT, DEFAULT_SHIM_PORT = 9720, 9713
MAX_VALUE_CHARS = 1024


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    parse: Callable[[str], T]
    default: T
    help: str

    def read(self, variables: Mapping[str, str] = os.environ) -> T:
        """Return the value now in the environment. A blank one counts as unset."""
        text = variables.get(self.name, "").strip()
        if not text:
            return self.default
        if len(text) > MAX_VALUE_CHARS:
            raise BadSetting(f"{self.name} is over {MAX_VALUE_CHARS} characters.", "Correct it.")
        try:
            return self.parse(text)
        except ValueError as error:
            raise BadSetting(f"{self.name} is {text!r}: {error}.", "Correct or unset it.") from None


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("it must be 1 or 0")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise ValueError("it must be a number of seconds, 0 or more")


def _count(text: str) -> int:
    if text.isascii() and text.isdigit() and int(text) <= 99:
        return int(text)
    raise ValueError("it must be a whole number from 0 to 99")


def _sendable(text: str) -> str:
    """The environment can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


OPSERVER = Setting("RGPU_OPSERVER", str, f"127.0.0.1:{DEFAULT_PORT}", "The server's address.")
SHIM_SERVER = Setting("RGPU_SERVER", str, f"127.0.0.1:{DEFAULT_SHIM_PORT}", "The shim's server.")
TOKEN = Setting("RGPU_TOKEN", _sendable, "", "The secret that client and server share.")
ALLOW_VERSION_MISMATCH = Setting(
    "RGPU_ALLOW_VERSION_MISMATCH", _flag, False, "Use a server with another torch major.minor."
)
RECONNECT_SECONDS = Setting(
    "RGPU_RECONNECT_SECONDS", _seconds, 60.0, "How long a client tries to mend a broken link."
)
BLOCKING = Setting("RGPU_BLOCKING", _flag, False, "Wait after every operation.")
SESSION_GRACE = Setting(
    "RGPU_SESSION_GRACE", _seconds, 120.0, "How long a server keeps a disconnected session."
)
TF32 = Setting[bool | None](
    "RGPU_TF32", _flag, None, "Allow or forbid TF32 on a server. Unset, it follows each client."
)
ALLOCATOR = tuple(  # As in PyTorch, the first that is set counts.
    Setting(name, _sendable, "", "PyTorch's settings for the server's allocator.")
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
)
CUDA_ALIAS = Setting(
    "OUTBOARD_CUDA_ALIAS", _count, 0, "Private: how many GPUs `outboard run` shows as cuda."
)
GPU_MASK = "CUDA_VISIBLE_DEVICES"  # Read as it is, since an empty one is not an unset one.
INHERITED_MASK = Setting(
    "OUTBOARD_INHERITED_MASK", str, "", "Private: the mask that `outboard run` itself was given."
)
DEPLOYED = Setting("OUTBOARD_DEPLOYED", _flag, False, "Private: deploying started this server.")
STATS = Setting("OUTBOARD_STATS", _flag, False, "Private: `outboard run --stats` was given.")
WATCH_FOLDER = Setting("OUTBOARD_WATCH", str, "", "Private: where `outboard watch` takes notes.")
PROFILE = Setting("OUTBOARD_PROFILE", str, "", "Private: `outboard profile`'s steps and folder.")
LAUNCHER = Setting("OUTBOARD_LAUNCHER", str.lower, "", "Whose variables give the ranks.")
SITE = Setting("OUTBOARD_SITE", str, "", "The name or the file of the cluster's profile.")
RUN_ID = Setting("OUTBOARD_RUN_ID", str, "", "Private: tells one `outboard launch` from another.")
HOST_CONFIG = Setting(
    "OUTBOARD_HOST_CONFIG",
    Path,
    Path("/etc/outboard/host.toml"),
    "If this file exists, leases come from the daemon.",
)
ENGINE = Setting("OUTBOARD_ENGINE", str, "", "The container engine: podman or docker.")
COMPILER = Setting[list[str]]("CXX", shlex.split, [], "The compiler that builds the native core.")


def startup_path() -> dict[str, str]:
    """Return the variable under which every Python starts with `startup/sitecustomize.py`."""
    folders = (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def cache_folder() -> Path:
    """Where files that can be made again are kept."""
    return platformdirs.user_cache_path("outboard")


def data_folder() -> Path:
    return platformdirs.user_data_path("outboard")


def config_folder() -> Path:
    return platformdirs.user_config_path("outboard")
