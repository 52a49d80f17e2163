"""The private line between the listener and a session's process. Each sees the other's end."""

import contextlib
import socket
import struct

_RESUME = struct.Struct("<Q")  # The last frame that the client has. Its socket comes with this.
_MAX_REPORT_CHARS = 1000
ENDED = "ended: "  # Starts a session's last report, before the reason.
PARKING = "parking: "  # Before the reason.
PROGRESS = "progress: "  # Before the bytes that are restored so far, and their total.
RESTORED = "restored"
ON_DISK = 4  # The exit code of a session that has been parked, or could not yet be restored.
DEVICE_FAILED = 3  # A session's exit code after a CUDA error that it cannot outlive.
# The client leaves the packing of an RNN's weights to cuDNN, and its user cannot change that.
EXPECTED_WARNING = "RNN module weights are not part of single contiguous chunk"


def pass_connection(control: socket.socket, connection: socket.socket, last_frame: int) -> None:
    socket.send_fds(control, [_RESUME.pack(last_frame)], [connection.fileno()])


def take_connection(control: socket.socket) -> tuple[socket.socket, int] | None:
    """Return None when the listener has gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(control, _RESUME.size, 1)
    except ConnectionError:
        return None
    if not descriptors:
        return None
    return socket.socket(fileno=descriptors[0]), _RESUME.unpack(data)[0]


def report(control: socket.socket, event: str) -> None:
    line = " ".join(event.split())[:_MAX_REPORT_CHARS]
    with contextlib.suppress(OSError):
        control.sendall(f"{line}\n".encode(errors="replace"))
