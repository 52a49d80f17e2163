"""Records as they come from the client: a header, a word for each parameter, and their bytes."""

import struct
from collections.abc import Callable, Iterator

from outboard.errors import ProtocolError

HEADER = struct.Struct("<IHHQ")  # Bytes that follow, the call's number, its answer, its context.
NO_ANSWER, ANSWER_NOW, ANSWER_LATER = range(3)
# The status, whether it is an earlier call's, and then the bytes of data, stdout and stderr.
REPLY = struct.Struct("<iIIII")
HEARTBEAT = REPLY.pack(-1, 0, 0, 0, 0)
NOTICE = -2  # In place of the status, in an answer that nobody waits for.
MAX_RECORD_BYTES = 1 << 30
_BUFFER_BYTES = 4 << 20


def read_records(
    read_into: Callable[[memoryview], int],
) -> Iterator[tuple[int, int, int, memoryview]]:
    """Yield each record's header and body, which is valid until the next. Stop when input ends."""
    usual = buffer = memoryview(bytearray(_BUFFER_BYTES))
    start = end = 0
    unpack, header_bytes = HEADER.unpack_from, HEADER.size
    while True:
        needed = header_bytes
        while end - start >= header_bytes:
            size, number, answer, context = unpack(buffer, start)
            if (stop := start + header_bytes + size) > end:
                needed += size
                break
            yield number, answer, context, buffer[start + header_bytes : stop]
            start = stop
        if needed > MAX_RECORD_BYTES:
            raise ProtocolError(f"A record has {needed} bytes; the limit is {MAX_RECORD_BYTES}.")
        if start == end or start + needed > len(buffer):
            target = usual if needed <= len(usual) else memoryview(bytearray(needed))
            target[: end - start] = buffer[start:end]
            buffer, start, end = target, 0, end - start
        # Reading little past a large record saves moving the next one's start.
        count = read_into(buffer[end : start + max(needed, _BUFFER_BYTES // 16)])
        if not count:
            return
        end += count
