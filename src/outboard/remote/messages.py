"""Split what comes from a login into messages. `agent/channel.py` gives their form."""

import collections
import json
from dataclasses import dataclass
from typing import Any

from outboard.errors import ProtocolError
from outboard.remote import bootstrap
from outboard.remote.agent.channel import CHECKSUM_BYTES, MARK, MAX_MESSAGE_BYTES, checksum

_STRAY_LINES, _STRAY_BYTES = 4, 300
_MIXED = "A message is damaged. Something that a start-up file there has started may be printing."


@dataclass(frozen=True)
class Message:
    kind: str
    value: Any = None
    data: bytes = b""


class Decoder:
    def __init__(self) -> None:
        # The last lines that were not ours: a start-up file's, or a refusal.
        self.stray: collections.deque[str] = collections.deque(maxlen=_STRAY_LINES)
        self._unread, self._searched = bytearray(), 0
        self._head: tuple[str, Any, int] | None = None

    def feed(self, data: bytes) -> list[Message]:
        self._unread += data
        messages: list[Message] = []
        while True:
            if self._head:
                kind, value, size = self._head
                if len(self._unread) < size:
                    return messages
                body = bytes(self._unread[: max(size - CHECKSUM_BYTES, 0)])
                if size and checksum(body) != self._unread[len(body) : size]:
                    raise ProtocolError(_MIXED)
                messages.append(Message(kind, value, body))
                del self._unread[:size]
                self._head = None
            if (end := self._unread.find(b"\n", self._searched)) < 0:
                if len(self._unread) > MAX_MESSAGE_BYTES:
                    raise ProtocolError(f"The host sent a line of over {MAX_MESSAGE_BYTES} bytes.")
                self._searched = len(self._unread)
                return messages
            line, self._searched = bytes(self._unread[:end]), 0
            del self._unread[: end + 1]
            self._take(line)

    def _take(self, line: bytes) -> None:
        if MARK.encode() in line:
            try:
                kind, value, size = json.loads(line.partition(MARK.encode())[2])
                if not 0 <= (size or 0) <= MAX_MESSAGE_BYTES:
                    raise ValueError(size)
            except (ValueError, TypeError, RecursionError) as error:
                raise ProtocolError(_MIXED) from error
            self._head = kind, value, size or 0
        elif bootstrap.MARK.encode() in line:
            words = line.partition(bootstrap.MARK.encode())[2].decode(errors="replace").split()
            self._head = "shell", words, 0
        elif line.strip():
            self.stray.append(line[:_STRAY_BYTES].decode(errors="replace").strip())
