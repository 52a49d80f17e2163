"""Put an environment and outboard's code on the host, under a lock.

Each folder gets its final mark last, so one that an interruption left behind is made again.
"""

import collections
import contextlib
import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import time
from typing import Any

from outboard.errors import CannotDeploy
from outboard.remote.agent.base import CACHE, ROOT, tell
from outboard.remote.agent.removing import missing_folders, note_as_made

MAX_LINE_BYTES = 2000
_PROGRESS_SECONDS = 2
_PIP_WITH_RAW_PROGRESS = 25
_INSPECT = """
import importlib.metadata, json, sys
def version(name):
    try:
        return importlib.metadata.version(name)
    except ImportError:
        return None
print(json.dumps({name: version(name) for name in sys.argv[1:]}))
"""

_lock: list[int] = []  # The lock's descriptor, while this agent holds the lock.


def try_lock(who: str) -> str | None:
    """Take the lock, or say who has it. The system drops it with this process."""
    missing = missing_folders()
    ROOT.mkdir(parents=True, exist_ok=True)
    path = ROOT / "lock"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # `--remove` deletes it.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"{who}, since {time.strftime('%H:%M:%S')}".encode())
            _lock.append(os.dup(descriptor))
            note_as_made(missing)
            _close_folders()
            return None
    except (BlockingIOError, FileNotFoundError):
        pass
    finally:
        holder = os.pread(descriptor, 200, 0).decode(errors="replace")
        os.close(descriptor)
    return holder or "another deployment"


def _close_folders() -> None:
    """A link is left as it is, since it may lead to a folder that the user shares."""
    for folder in (ROOT.parent, ROOT, CACHE):
        with contextlib.suppress(OSError):
            if not folder.is_symlink():
                folder.chmod(0o700)


def unlock() -> None:
    while _lock:
        os.close(_lock.pop())


def put_code(digest: str, files: dict[str, str]) -> str:
    folder, draft = ROOT / "code" / digest, ROOT / "code" / "draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        for name, text in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")
        draft.rename(folder)
    return str(folder)


def locate(python: str) -> str:
    if found := shutil.which(os.path.expanduser(python)):
        return os.path.abspath(found)
    raise CannotDeploy(
        f"The host has no {python}.",
        "Name another with --remote-python, or give --remote-python '' to have an environment "
        "made.",
    )


def versions(python: str, names: list[str]) -> dict[str, str | None]:
    """Return the version of each package that this Python has."""
    done = subprocess.run(
        [python, "-P", "-c", _INSPECT, *names],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=environment(),
        check=False,
    )
    try:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError):
        text = done.stderr.decode(errors="replace").strip()[-500:]
        raise CannotDeploy(
            f"{python} does not run: {text}", "Repair it, or name another."
        ) from None


def environment(*paths: str) -> dict[str, str]:
    ours = os.pathsep.join(filter(None, (*paths, os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": ours, "PYTHONUNBUFFERED": "1"}


def is_made(name: str) -> bool:
    folder = ROOT / "environments" / name
    return (folder / "ready").exists() and (folder / "bin/python").exists()


def make_environment(name: str, requirement: str, indexes: dict[str, str]) -> str:
    folder = ROOT / "environments" / name
    python = str(folder / "bin/python")
    if not is_made(name):
        shutil.rmtree(folder, ignore_errors=True)
        _run([sys.executable, "-m", "venv", str(folder)], {}, "Making an environment")
        _pip(python, [requirement], indexes)
        (folder / "ready").touch()
    return python


def add_packages(python: str, name: str, requirements: list[str], indexes: dict[str, str]) -> str:
    """Install beside the environment, never in it: it may be the user's own."""
    folder, draft = ROOT / "packages" / name, ROOT / "packages" / "draft"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        _pip(python, ["--target", str(draft), *requirements], indexes)
        draft.rename(folder)
    return str(folder)


def _pip(python: str, arguments: list[str], indexes: dict[str, str]) -> None:
    command = [python, "-P", "-m", "pip", "install", "--no-cache-dir", "--no-input", "--no-user"]
    if not (version := versions(python, ["pip"])["pip"]):
        raise CannotDeploy(f"{python} has no pip.", f"Run `{python} -m ensurepip` on the host.")
    style = "raw" if int(version.partition(".")[0]) >= _PIP_WITH_RAW_PROGRESS else "off"
    scratch = ROOT / "scratch"  # /tmp is often too small for torch.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    # An index's address may hold a password, so it stays out of the command line.
    variables = {**indexes, "TMPDIR": str(scratch), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    _run([*command, "--progress-bar", style, *arguments], variables, "pip")
    shutil.rmtree(scratch, ignore_errors=True)


def _run(command: list[str], variables: dict[str, str], activity: str) -> None:
    last_lines: collections.deque[str] = collections.deque(maxlen=3)
    quiet_until = 0.0
    options: Any = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    # The child shares the lock, so no other deployment starts while an orphaned pip writes.
    with subprocess.Popen(
        command, env=environment() | variables, pass_fds=_lock, **options
    ) as child:
        try:
            assert child.stdout
            while data := child.stdout.readline(MAX_LINE_BYTES):
                line = data.decode(errors="replace").rstrip()
                if progress := re.fullmatch(r"Progress (\d+) of (\d+)", line):
                    if time.monotonic() < quiet_until or progress[1] == "0":
                        continue
                    line = "  {:,.0f} of {:,.0f} MB".format(
                        *(int(n) / 1e6 for n in progress.groups())
                    )
                elif line:
                    last_lines.append(line)
                quiet_until = time.monotonic() + _PROGRESS_SECONDS
                tell("say", f"  {line}")
        except BaseException:
            child.kill()
            raise
    if child.returncode != 0:
        raise CannotDeploy(
            f"{activity} failed on the host: {' '.join(last_lines)}",
            "\nCheck its network and disk, and deploy again. --index-url names a mirror, and "
            "--remote-python an environment that already has torch.",
        )
