"""Frames: what travels after the handshake.

Each side numbers its frames from 1, with no gaps, and keeps them until the other has confirmed
them. After a cut, the server sends again all that the client says it lacks. The client sends again
all that it holds, and the server skips the repeats. So each command runs exactly once. Frames
that only concern one connection have the number 0, and are never sent again.
"""

import enum
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from outboard.errors import ProtocolError

HEADER = struct.Struct("<BIQQQ")  # The fields of Header.
MAX_BODY_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20  # The most tensor data in one frame.
SERVER_TIMES = struct.Struct("<dddd")  # The fields of ServerTimes.
HEARTBEAT_MILLISECONDS = 1000


class Kind(enum.IntEnum):
    # To the server. The subject is the number of its first command, and the offset confirms the
    # server's frames up to that number.
    COMMANDS = 1
    UPLOAD = 2  # To the server. Bytes for the storage in slot `subject`, at `offset`.
    DOWNLOAD = 3  # To the client. Bytes for the Read numbered `subject`, at `offset`.
    REPLY = 4  # To the client. Answers the request numbered `subject`. The offset is 1 on failure.
    FAILURE = 5  # To the client. The command numbered `subject` failed. Sent before its ACK.
    ACK = 6  # To the client. Confirms frames up to `subject`. The offset is the memory budget.
    # Its body, if it has one, is in the form of SERVER_TIMES.
    CLOSE = 7  # The session ends. The body is the reason, as text.
    # To the client. The offset is 1 if the server is waiting for input, and the subject then
    # counts the bytes that it has had on this connection.
    HEARTBEAT = 8
    PACKED = 9  # COMMANDS, with its body in the form of repeats.py.
    KEEP = 10  # An UPLOAD that the cache had, and should have again.
    CACHED = 11  # In place of a KEEP. The body is the key of the bytes: see caching.py.
    # To the client. The cache lacks a CACHED frame's bytes, and the server reads no more on this
    # connection. On the next, the client sends all that it holds in full.
    RESEND = 12
    PACKED_UPLOAD = 13  # An UPLOAD, with its body in the form of packing.py.
    PARKED = 14  # To the client. The session is on the host's disk, and this connection ends.


_KINDS = {kind.value: kind for kind in Kind}
UNNUMBERED = (Kind.ACK, Kind.CLOSE, Kind.HEARTBEAT, Kind.RESEND, Kind.PARKED)
FROM_SERVER = (Kind.DOWNLOAD, Kind.REPLY, Kind.FAILURE, *UNNUMBERED)
WITH_TENSOR_DATA = (Kind.UPLOAD, Kind.PACKED_UPLOAD, Kind.KEEP, Kind.DOWNLOAD)


class Header(NamedTuple):
    kind: Kind
    body_bytes: int
    number: int
    subject: int
    offset: int


class ServerTimes(NamedTuple):
    """The session's totals so far."""

    running_seconds: float  # Of commands.
    receiving_seconds: float  # Of uploads.
    # The link's speed: the bodies of uploads as they travelled, and the time spent reading them.
    arrived_bytes: float
    arriving_seconds: float


@dataclass
class Encoder:
    last_number: int = 0

    def header(self, kind: Kind, body_bytes: int, subject: int = 0, offset: int = 0) -> bytes:
        """Return the next frame's header. The caller sends the body from where it lies."""
        _check_size(kind, body_bytes)
        if kind in UNNUMBERED:
            return HEADER.pack(kind, body_bytes, 0, subject, offset)
        self.last_number += 1
        return HEADER.pack(kind, body_bytes, self.last_number, subject, offset)


@dataclass
class Decoder:
    """Reads headers. The caller reads each body, so tensor data can go straight to its place.

    There is one for each connection. Its first frame may repeat any up to `done_before`.
    """

    done_before: int = 0
    _last_number: int = field(default=0, init=False)
    _unread: bytearray = field(default_factory=bytearray, init=False)

    @property
    def missing_bytes(self) -> int:
        return HEADER.size - len(self._unread)

    def feed(self, data: bytes) -> Header | None:
        """Take at most `missing_bytes`, and return the header once it is whole."""
        self._unread += data
        if len(self._unread) < HEADER.size:
            return None
        code, body_bytes, number, subject, offset = HEADER.unpack(self._unread)
        self._unread.clear()
        kind = _KINDS.get(code)
        if kind is None:
            raise ProtocolError(f"A frame has the unknown kind {code}.")
        _check_size(kind, body_bytes)
        due = (self._last_number or self.done_before) + 1
        if kind in UNNUMBERED:
            due = 0
        elif not self._last_number and 0 < number < due:
            due = number
        if number != due:
            raise ProtocolError(f"Frame {number} arrived where frame {due} was due.")
        self._last_number = number or self._last_number
        return Header(kind, body_bytes, number, subject, offset)


def _check_size(kind: Kind, body_bytes: int) -> None:
    limit = CHUNK_BYTES if kind in WITH_TENSOR_DATA else MAX_BODY_BYTES
    if body_bytes > limit:
        raise ProtocolError(f"A frame has {body_bytes} bytes; the limit is {limit}.")
