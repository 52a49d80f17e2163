"""Batches of commands, written as pieces of earlier ones. `csrc/link/repeats.h` is the other half.

A training step is nearly the same bytes each time, so most of it need not be sent again. A packed
body is a MessagePack array. Each item is new bytes, or `[distance, length]`: the bytes that start
that far before the end of all earlier packed bodies.
"""

import msgspec

from outboard.errors import ProtocolError
from outboard.wire.plans import Count

HISTORY_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 256 << 10
_PIECES = msgspec.msgpack.Decoder(list[bytes | tuple[Count, Count]])


class Unpacker:
    """There is one for a session. It must be given each packed body exactly once, in order."""

    def __init__(self, history: bytes = b"") -> None:
        self.history = bytearray(history)

    def unpack(self, body: bytes) -> bytearray:
        try:
            pieces = _PIECES.decode(body)
        except msgspec.DecodeError as error:
            raise ProtocolError(f"A packed frame is malformed: {error}.") from error
        history, unpacked = self.history, bytearray()
        end = len(history)
        for piece in pieces:
            if isinstance(piece, bytes):
                unpacked += piece
            else:
                distance, length = piece
                if not length <= distance <= end:
                    raise ProtocolError("A packed frame repeats bytes that were not sent.")
                unpacked += history[end - distance : end - distance + length]
            if len(unpacked) > MAX_UNPACKED_BYTES:
                raise ProtocolError(f"A packed frame has over {MAX_UNPACKED_BYTES} bytes.")
        history += unpacked
        del history[:-HISTORY_BYTES]
        return unpacked
