"""The lock of deployments, and what the laptop sends: outboard's code, pip, and a Python."""

import contextlib
import io
import os
import shutil
import signal
import subprocess
import tempfile
import time
import zipfile

from outboard.errors import CannotDeploy
from outboard.process.locks import Lock
from outboard.process.table import Processes
from outboard.remote.agent.base import CACHE, ROOT, link_to_python, read_record
from outboard.remote.agent.removing import missing_folders, note_as_made

CODE = ROOT / "code"
_UNUSED_CODE_SECONDS = 24 * 3600  # Newer code may be about to start.

lock = Lock(ROOT / "lock")


def make_root() -> None:
    """Make outboard's folders, and close them to others. A link may lead to one that is shared."""
    missing = missing_folders()
    ROOT.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # A full disk must not stop `--remove`.
        note_as_made(missing)
    for folder in (ROOT.parent, ROOT, CACHE):
        with contextlib.suppress(OSError):
            if not folder.is_symlink():
                folder.chmod(0o700)
    link_to_python()


def try_lock(who: str) -> str | None:
    """Take the lock, or say who has it. It ends with this process."""
    make_root()
    processes = Processes()
    if lock.take():
        with contextlib.suppress(OSError):  # A full disk must not stop `--remove`.
            since, pid = time.strftime("%H:%M:%S"), os.getpid()
            lock.path.write_text(f"{who}, since {since}\n{pid}\n{processes.birth(pid)}")
        return None
    holder = ""
    with contextlib.suppress(OSError, ValueError):
        holder, *process = lock.path.read_text(errors="replace")[:1000].split("\n")
        number, birth = process
        # The same command has logged in again. Its earlier agent has yet to hear of the break.
        if holder.startswith(f"{who},") and processes.birth(int(number)) == birth:
            os.kill(int(number), signal.SIGTERM)
    return holder[:200] or "another deployment"


def unlock() -> None:
    lock.release()


def find_code(digest: str) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        os.utime(CODE / digest)
        return str(CODE / digest)
    return None


def put_code(digest: str, archive: bytes) -> str:
    make_root()
    CODE.mkdir(exist_ok=True)
    _delete_unused_code()
    draft = tempfile.mkdtemp(prefix="draft-", dir=CODE)
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        with contextlib.suppress(OSError):  # Another login was first.
            os.rename(draft, CODE / digest)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return str(CODE / digest)


def _delete_unused_code() -> None:
    records = (*ROOT.glob("servers/*/*.json"), *ROOT.glob("runs/*/run.json"))
    in_use = {path for record in records for path in read_record(record).get("paths", ())}
    for folder in CODE.iterdir():
        with contextlib.suppress(OSError):
            is_old = time.time() - folder.stat().st_mtime > _UNUSED_CODE_SECONDS
            if is_old and str(folder) not in in_use:
                shutil.rmtree(folder)


def install_python(script: str, uv: bytes) -> None:
    """The script is the one that a host with no Python runs: see `remote/bootstrap.py`."""
    done = subprocess.run(
        ["/bin/sh", "-c", script], input=uv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode != 0:
        raise CannotDeploy(" ".join(done.stdout.decode(errors="replace").split())[-500:])
