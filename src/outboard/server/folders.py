"""Where a server's files go. `outboard deploy --remove` deletes those of deployed servers."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

from outboard import private, settings

# Left alone, these are in the temporary folder, or mixed with those of the user's own programs.
_COMPILERS_FOLDERS = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "PYTORCH_KERNEL_CACHE_PATH": "kernels",
    "CUDA_CACHE_PATH": "driver",
}


def _kind() -> str:
    return "deployed" if settings.DEPLOYED.read() else "served"


def name_for(token: str) -> str:
    """Whoever lacks the token cannot even learn what was sent with it."""
    return hashlib.sha256(token.encode()).hexdigest()[:16]


def uploads_for(token: str) -> Path:
    return settings.cache_folder() / "uploads" / f"{_kind()}-{name_for(token)}"


def shim_modules() -> Path:
    """Where the shim's server keeps its clients' GPU code."""
    return settings.cache_folder() / "compiled" / _kind() / "modules"


def parked_sessions() -> Path:
    """Not in the cache, since they cannot be made again."""
    return settings.data_folder() / "parked" / _kind()


def every_upload_cache() -> list[Path]:
    """Include the caches of other tokens, whose servers may be gone."""
    folders = settings.cache_folder().glob("uploads/*/")
    return [
        each for each in folders if re.fullmatch("((deployed|served)-)?[0-9a-f]{16}", each.name)
    ]


def keep_files_private() -> None:
    """Call this before torch is imported. Compiled code tells what a model is."""
    os.umask(0o077)
    folder = settings.cache_folder() / "compiled" / _kind()
    with contextlib.suppress(OSError):  # The mask still holds wherever they go.
        # Inductor keeps its precompiled headers there, whatever it is told.
        os.environ["TMPDIR"] = tempfile.tempdir = str(private.make_folder(folder / "temporary"))
        for variable, name in _COMPILERS_FOLDERS.items():
            os.environ.setdefault(variable, str(private.make_folder(folder / name)))
