"""What the client sends, as the server's own decoders read it. There is no socket."""

import io

from hypothesis import given
from hypothesis import strategies as st

from outboard.wire import frames, messages
from outboard.wire.frames import Kind
from outboard.wire.repeats import HISTORY_BYTES, Unpacker


def add(outbox, entry, site=0):
    if isinstance(entry, int):
        return outbox.add_free(entry)
    data = messages.encode(entry)
    return outbox.add_command(data, len(data), site)


def send(outbox, step=1 << 30):
    """Return each frame's header and body."""
    outbox.seal()
    stream, found = io.BytesIO(), []
    while piece := outbox.bytes_of("unsent")[:step]:
        outbox.mark_sent(stream.write(piece))
    stream.seek(0)
    while data := stream.read(frames.HEADER.size):
        header = frames.Header(*frames.HEADER.unpack(data))
        found.append((header, stream.read(header.body_bytes)))
    return found


def entries_of(header, body, unpacker):
    return messages.decode_entries(unpacker.unpack(body) if header.kind == Kind.PACKED else body)


calls = st.lists(st.integers(0, 300) | st.binary(max_size=30), min_size=1, max_size=6)
batches = st.lists(st.lists(calls | st.integers(0, 70_000), min_size=1), min_size=1, max_size=5)


@given(batches, st.sampled_from([1, 7, 1 << 30]))
def test_batches_arrive_as_they_were_queued(native, some, step):
    outbox, unpacker, commands = native("outbox"), Unpacker(), 0
    for number, batch in enumerate(some * 2, 1):
        for entry in batch:
            add(outbox, entry)
        [(header, body)] = send(outbox, step)
        assert (header.number, header.subject) == (number, commands + 1)
        assert entries_of(header, body, unpacker) == batch
        commands += sum(not isinstance(entry, int) for entry in batch)


def test_a_batch_that_repeats_is_a_few_bytes_while_the_history_moves_on(native):
    outbox, unpacker, sizes = native("outbox"), Unpacker(), []
    batch = [[n, bytes([n]) * 300] for n in range(100)]
    for _ in range(3 * HISTORY_BYTES // 30_000):
        for entry in batch:
            add(outbox, entry)
        [(header, body)] = send(outbox)
        assert entries_of(header, body, unpacker) == batch
        sizes.append(len(body))
    assert sizes[0] > 30_000 and max(sizes[1:]) < 100


def test_a_frame_is_kept_until_it_is_acknowledged(native):
    outbox, sent = native("outbox"), []
    for site in (11, 12, 13):
        add(outbox, [site], site)
        sent += send(outbox)
    assert outbox.acknowledge(1) and not outbox.acknowledge(4)
    assert [outbox.site_of(command) for command in (1, 2, 3)] == [0, 12, 13]
    outbox.rewind()
    assert send(outbox) == sent[1:]
    assert outbox.acknowledge(3) and outbox.held_bytes() == 0


def test_a_cached_upload_goes_as_its_key_and_after_a_cut_in_full(native):
    outbox = native("outbox")
    outbox.add_upload(b"weights", 7, b"key")
    assert [(header.kind, body) for header, body in send(outbox)] == [(Kind.CACHED, b"key")]
    outbox.rewind()
    assert [(header.kind, body) for header, body in send(outbox)] == [(Kind.KEEP, b"weights")]
