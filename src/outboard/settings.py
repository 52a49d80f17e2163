"""All of outboard's environment variables. docs/reference.md describes the public ones."""

import contextlib
import os
import re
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
TRUE_WORDS, FALSE_WORDS = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    parse: Callable[[str], T]
    default: T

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
    if text.lower() in TRUE_WORDS:
        return True
    if text.lower() in FALSE_WORDS:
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


def _size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise ValueError("a number of bytes")
    return int(text)


def _sendable(text: str) -> str:
    """The environment can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


OPSERVER = Setting("RGPU_OPSERVER", str, f"127.0.0.1:{DEFAULT_PORT}")
SHIM_SERVER = Setting("RGPU_SERVER", str, f"127.0.0.1:{DEFAULT_SHIM_PORT}")
TOKEN = Setting("RGPU_TOKEN", _sendable, "")
ALLOW_VERSION_MISMATCH = Setting("RGPU_ALLOW_VERSION_MISMATCH", _flag, False)
RECONNECT_SECONDS = Setting("RGPU_RECONNECT_SECONDS", _seconds, 60.0)
BLOCKING = Setting("RGPU_BLOCKING", _flag, False)
LAZY_READS = Setting("RGPU_LAZY_READS", _flag, False)
KEEP_VALUES = Setting("RGPU_KEEP_VALUES", _flag, True)
COMPRESS = Setting[bool | None]("RGPU_COMPRESS", _flag, None)
SESSION_GRACE = Setting("RGPU_SESSION_GRACE", _seconds, 120.0)
SESSION_KEEP = Setting("RGPU_SESSION_KEEP", str, "24h")  # For `units.parse_seconds`.
TF32 = Setting[bool | None]("RGPU_TF32", _flag, None)
ALLOCATOR = tuple(  # As in PyTorch, the first that is set counts.
    Setting(name, _sendable, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
)
GPU_MASK = "CUDA_VISIBLE_DEVICES"  # Read as it is, since an empty mask is not an unset one.
LAUNCHER = Setting("OUTBOARD_LAUNCHER", str.lower, "")
SITE = Setting("OUTBOARD_SITE", str, "")
HOST_CONFIG = Setting("OUTBOARD_HOST_CONFIG", Path, Path("/etc/outboard/host.toml"))
ENGINE = Setting("OUTBOARD_ENGINE", str, "")
LEASE = Setting("OUTBOARD_LEASE", str, "")
GPU_MEMORY = Setting("OUTBOARD_GPU_MEMORY_BYTES", _size, 0)
COMPILER = Setting[list[str]]("CXX", shlex.split, [])

# The rest are private: a command sets them for its children.
CUDA_ALIAS = Setting("OUTBOARD_CUDA_ALIAS", _count, 0)  # How many GPUs to show as cuda.
INHERITED_MASK = Setting("OUTBOARD_INHERITED_MASK", str, "")  # The mask of `outboard run` itself.
DEPLOYED = Setting("OUTBOARD_DEPLOYED", _flag, False)  # Whether deploying started this server.
LEASED_SERVER = Setting("OUTBOARD_LEASED_SERVER", _flag, False)  # Whether it serves one run alone.
SESSIONS_FILE = Setting("OUTBOARD_SESSIONS", str, "")  # Where such a server lists its sessions.
SESSION_NOTES = Setting("OUTBOARD_SESSION_NOTES", str, "")  # See `runs/leftovers.py`.
OWN_SERVER = Setting[list[str]]("OUTBOARD_OWN_SERVER", shlex.split, [])  # Under --on-host: options.
STATS = Setting("OUTBOARD_STATS", _flag, False)  # Whether `outboard run` has --stats.
WATCH_FOLDER = Setting("OUTBOARD_WATCH", str, "")  # Where programs leave facts for `watch`.
WATCH_RANKS = Setting(
    "OUTBOARD_WATCH_RANKS", str, ""
)  # A pause, and the folder for ranks' answers.
WATCHED_RANK = Setting("OUTBOARD_WATCHED_RANK", str, "")  # See `startup/outboard_rank.py`.
JOB_SCRIPT = Setting("OUTBOARD_JOB_SCRIPT", str, "")  # A PBS job's seconds, and its script.
JOB_ID_FILE = Setting("OUTBOARD_JOB_ID_FILE", str, "")  # Where its new id is noted.
RESTARTS = Setting("OUTBOARD_RESTARTS", str, "")  # How often a PBS job has been queued again.
PROFILE = Setting("OUTBOARD_PROFILE", str, "")  # The steps and the folder of `outboard profile`.
RUN_ID = Setting("OUTBOARD_RUN_ID", str, "")  # Tells one `outboard launch` from another.
SHIM_FOLDER = Setting("OUTBOARD_SHIM", str, "")  # Where the loader's hook finds the libraries.
SHIM_LOG = Setting("OUTBOARD_SHIM_LOG", str, "")  # Where that hook lists the files that load.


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
