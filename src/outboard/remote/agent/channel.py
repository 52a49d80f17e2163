"""The agent's side of its conversation with the laptop.

A message is a line of JSON, `[kind, value, size]`, and then that many raw bytes unless `size` is
null. Each of the agent's lines starts with a mark, because login scripts print around them. Its raw
bytes end with their CRC-32, because a job that such a script left running may print among them.
"""

import contextlib
import json
import os
import select
import threading
import time
import zlib
from typing import Any

MARK = "@outboard-agent@"
MAX_MESSAGE_BYTES = 64 << 20  # Of the line, and of the bytes after it.
BEAT_SECONDS, CHECKSUM_BYTES = 4, 4

_writing, _unread = threading.Lock(), bytearray()


def encode(kind: str, value: Any, data: bytes | None = None) -> bytes:
    head = [kind, value, None if data is None else len(data)]
    return json.dumps(head, separators=(",", ":")).encode() + b"\n" + (data or b"")


def checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES, "little")


def tell(kind: str, value: Any, data: bytes | None = None) -> None:
    data = data and data + checksum(data)
    with _writing:
        write_all(1, MARK.encode() + encode(kind, value, data))


def write_all(descriptor: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        try:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def beat() -> None:
    """Run in a thread. The laptop takes silence for a broken link."""
    with contextlib.suppress(OSError):
        while True:
            time.sleep(BEAT_SECONDS)
            tell("beat", None)


def has_input(seconds: float) -> bool:
    """Whether the laptop has spoken, or left."""
    return bool(_unread or select.select([0], [], [], seconds)[0])


def receive() -> tuple[str, Any, bytes | None]:
    """Raise EOFError when the laptop has left."""
    searched = 0
    while (end := _unread.find(b"\n", searched)) < 0:
        searched = len(_unread)
        _read_more()
    kind, value, size = json.loads(_unread[:end])
    del _unread[: end + 1]
    if size is None:
        return kind, value, None
    while len(_unread) < size:
        _read_more()
    data = bytes(_unread[:size])
    del _unread[:size]
    return kind, value, data


def _read_more() -> None:
    if len(_unread) > MAX_MESSAGE_BYTES or not (data := os.read(0, 1 << 20)):
        raise EOFError
    _unread.extend(data)
