"""What takes a login from the user's shell to a running agent: a shell, a Python, and source.

Nothing is sent until our own shell has spoken, because a start-up file may have put another in its
place, which would run whatever came. That shell then runs one line at a time.
"""

import functools
import gzip
import io
import platform
import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from outboard.errors import CannotDeploy
from outboard.remote.agent.base import PYTHON_PLACES, READ_SOURCE, line_for

MARK = "@outboard-shell@"
NEW_ENOUGH = ("3.13", "3.12", "3.11")  # What every supported torch is built for.
GET_A_PYTHON = (
    "\nExport UV_PYTHON_INSTALL_MIRROR there, to a mirror that it can reach. Or install a Python, "
    "with conda for example, and name it with --remote-python: it needs no packages."
)
# In the order of their imports.
AGENT_MODULES = (
    *("errors", "stored", "process.children", "process.table", "process.locks", "parked"),
    *(
        f"remote.agent.{name}"
        for name in (
            *("base", "channel", "spawning", "jobs", "runs.records", "runs.supervisor"),
            *("runs.in_job", "facts", "removing", "installing", "pip", "environments"),
            *("serving", "sessions", "in_jobs"),
            *("runs.trees", "runs.projects", "runs.receiving", "runs.results", "runs.folders"),
            *("runs.following", "runs.starting", "loop"),
        )
    ),
)
_SAY = f'echo "{MARK[:5]}""{MARK[5:]}"'  # In two parts, since a refusal may quote the command.
# Any login shell reads this, csh and fish too: it is one line, with no ! or \ in it.
SHELL = f"/bin/sh -c '{_SAY} ready; while IFS= read -r line; do eval \"$line\"; done'"
_ROOT = "root=${XDG_DATA_HOME:-$HOME/.local/share}/outboard/deploy; PATH=$PATH:/usr/bin:/bin"


def find_python(named: str | None) -> bytes:
    """Start a Python that reads the agent, or say `none` and the host's kind.

    The agent itself runs on 3.10, so Ubuntu 22.04 needs no download to run the user's own Python.
    """
    places = " ".join(place.format(home='"$HOME"', root='"$root"') for place in PYTHON_PLACES)
    return (
        f'{_ROOT}; IFS= read -r named; case $named in "~/"*) named=$HOME/${{named#??}};; esac; '
        'for minor in 11 10; do for python in "$named" python3 python3.13 python3.12 python3.11 '
        f'python3.14 python python3.10 {places}; do "$python" -I -c '
        '"import sys, zlib; sys.exit(sys.version_info < (3, $minor))" </dev/null >/dev/null 2>&1 '
        f'&& {_SAY} python && exec "$python" -IXutf8 -c "{READ_SOURCE}"; done; done; '
        f"{_SAY} none $(uname -sm)\n{named or ''}\n"
    ).encode()


@functools.cache
def agent() -> bytes:
    """Return a line that evaluates to the agent's source. The packages above it are empty."""
    root, sources = Path(__file__).parent.parent, {"outboard": ""}
    for name in AGENT_MODULES:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            sources.setdefault(".".join(["outboard", *parts[:depth]]), "")
        sources[f"outboard.{name}"] = root.joinpath(*parts).with_suffix(".py").read_text("utf-8")
    return line_for(sources, "serve()")


def install_python(uv: bytes, versions: list[str]) -> str:
    """Return a line of shell that reads this uv, and installs the first version that it can."""
    install = '"$uv" python install --no-cache --no-bin --no-progress --install-dir "$root/pythons"'
    tries = " || ".join(f"{install} {shlex.quote(version)} </dev/null" for version in versions)
    return (
        f"( {_ROOT}; umask 077; uv=$root/pythons/uv.$$; trap 'rm -f \"$uv\"' EXIT; "
        f'head -c {len(uv)} | {{ mkdir -p "$root/pythons" && gzip -d >"$uv" || '
        '{ cat >/dev/null; false; }; } && chmod 700 "$uv" && '
        f"export UV_HTTP_RETRIES=${{UV_HTTP_RETRIES:-1}} && {{ {tries}; }} ) 2>&1"
    )


def report_exit(script: str) -> bytes:
    return f"{script}; {_SAY} $?\n".encode()


def uv_for(machine: str) -> bytes:
    """Return uv for a Linux host, packed with gzip. The host may have no way to get it itself."""
    if (sys.platform, platform.machine()) == ("linux", machine):
        from uv import find_uv_bin

        return gzip.compress(Path(find_uv_bin()).read_bytes(), 1)
    with tempfile.TemporaryDirectory() as folder:
        kinds = [f"--platform=manylinux_2_{glibc}_{machine}" for glibc in (17, 28)]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        done = subprocess.run(
            [*command, *kinds, f"--dest={folder}", "uv"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        for file in Path(folder).glob("*.whl"):
            wheel = zipfile.ZipFile(io.BytesIO(file.read_bytes()))
            (name,) = (name for name in wheel.namelist() if name.endswith("/scripts/uv"))
            return gzip.compress(wheel.read(name), 1)
    said = done.stderr.decode(errors="replace").strip()[-300:]
    raise CannotDeploy(f"This machine could not download uv for {machine}: {said}")


def own_python_version() -> str:
    return "{}.{}".format(*sys.version_info)
