"""End the sessions of a program that died, which would otherwise be parked for nobody.

Each process that has a session leaves its name in a private folder, in a file named for itself.
It stays there, since a process can still die after its last line of Python.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from outboard import settings
from outboard.credentials import find_token
from outboard.errors import BadSetting
from outboard.remote.dial import end_session
from outboard.remote.sockets import SocketFolder
from outboard.wire.address import parse_address

END_SECONDS = 3
_MAX_NAME_BYTES = 64


def note(session: str) -> None:
    if folder := settings.SESSION_NOTES.read():
        with contextlib.suppress(OSError):
            Path(folder, str(os.getpid())).write_text(session)


@contextlib.contextmanager
def ending(variables: Mapping[str, str], spares_the_living: bool) -> Iterator[dict[str, str]]:
    """Take the variables that lead to the server, and yield one more for the program."""
    with contextlib.closing(SocketFolder()) as folder:
        yield {settings.SESSION_NOTES.name: folder.path}
        with contextlib.suppress(OSError, BadSetting):
            if settings.OPSERVER.name not in variables:  # The server is the shim's.
                return
            for file in Path(folder.path).iterdir():
                if not (spares_the_living and _is_running(file.name)):
                    name = file.read_bytes()[:_MAX_NAME_BYTES].decode(errors="replace")
                    address = parse_address(settings.OPSERVER.read(variables), "the server")
                    token = variables.get(settings.TOKEN.name) or find_token()
                    end_session(address, token, name, END_SECONDS)


def has_had_session(variables: Mapping[str, str]) -> bool:
    with contextlib.suppress(OSError):
        return any(Path(settings.SESSION_NOTES.read(variables)).iterdir())
    return False


def _is_running(process: str) -> bool:
    try:
        return bool(psutil.Process(int(process)).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError):
        return False
