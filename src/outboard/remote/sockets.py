"""Sockets that only this user can open, so that nobody else can take their place or relay."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile

from outboard.wire.address import SocketPath

# A socket's path is short, and ssh gives a meaning to some characters in one.
_USABLE_FOLDER = re.compile(r"/[\w./-]{0,60}", re.ASCII)
_REMOVE_AT_END_OF_INPUT = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1") &'
_SEND_BUFFER_BYTES = 4 << 20  # What TCP grows to by itself.


def tune(connection: socket.socket) -> None:
    """Make small messages go at once, and large ones with few waits."""
    if connection.family == socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    else:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class SocketFolder:
    """A private folder. It goes at `close`, or with this process, however that ends."""

    def __init__(self) -> None:
        usual = tempfile.gettempdir()
        self.path = tempfile.mkdtemp(
            prefix="outboard-", dir=usual if _USABLE_FOLDER.fullmatch(usual) else "/tmp"
        )
        reader, writer = os.pipe()
        self._lifeline = open(writer, "wb")  # noqa: SIM115
        with open(reader, "rb") as end_of_input:
            subprocess.run(
                ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, "sh", self.path],
                stdin=end_of_input,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,
                check=False,
            )

    def socket(self, name: str) -> SocketPath:
        return SocketPath(os.path.join(self.path, name))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path):
                os.unlink(os.path.join(self.path, name))
            os.rmdir(self.path)
        self._lifeline.close()
