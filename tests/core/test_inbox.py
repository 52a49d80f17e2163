"""The client's reader of frames, with a good server and with bad ones. There is no socket."""

import contextlib
import ctypes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outboard.errors import ProtocolError
from outboard.wire import frames
from outboard.wire.frames import CHUNK_BYTES, HEADER, MAX_BODY_BYTES, Kind

READ = 5  # The number of a command that asks for 6 bytes.
GUARD = b"\xee" * 4


def frame(kind, number, body=b"", subject=READ, offset=0, size=None):
    return HEADER.pack(kind, len(body) if size is None else size, number, subject, offset) + body


GOOD = [
    frame(Kind.HEARTBEAT, 0),
    frame(Kind.FAILURE, 1, b"why", subject=2),
    frame(Kind.DOWNLOAD, 2, b"abcd"),
    frame(Kind.ACK, 0, bytes(16)),
    frame(Kind.DOWNLOAD, 3, b"ef", offset=4),
    frame(Kind.REPLY, 4, b"done"),
    frame(Kind.CLOSE, 0, b"bye"),
]


class Reader:
    def __init__(self, native, step, is_direct):
        self.inbox, self._step, self._is_direct = native("reader"), step, is_direct
        self._target = ctypes.create_string_buffer(bytes(6) + GUARD, 10)
        self.inbox.expect(READ, self._target, 6)

    def feed(self, data):
        for at in range(0, len(data), self._step):
            piece = data[at : at + self._step]
            self.inbox.feed(piece, len(piece), self._is_direct)
        assert self._target.raw[6:] == GUARD
        return self.inbox.bytes_of("violation").decode()

    @property
    def downloaded(self):
        return self._target.raw[:6]

    @property
    def headers(self):
        return [self.inbox.bytes_of("frame_header", n) for n in range(self.inbox.frame_count())]


@pytest.fixture(
    scope="module",
    params=[(1, False), (1, True), (1 << 30, False), (31, True)],
    ids=["bytewise", "bytewise in place", "whole", "pieces in place"],
)
def new_reader(native, request):
    return lambda: Reader(native, *request.param)


def test_frames_arrive_whole_and_the_start_of_another_waits(new_reader):
    reader = new_reader()
    assert reader.feed(b"".join(GOOD) + GOOD[0][:-1]) == ""
    assert reader.headers == [each[: HEADER.size] for each in GOOD]
    assert [reader.inbox.bytes_of("frame_body", n) for n in (1, 6)] == [b"why", b"bye"]
    assert (reader.downloaded, reader.inbox.bytes_of("reply", READ)) == (b"abcdef", b"done")
    assert (reader.inbox.outcome(READ), reader.inbox.last_frame()) == (1, 4)


def test_after_a_cut_at_any_byte_the_frames_that_it_lacks_complete_it(new_reader):
    stream = b"".join(GOOD)
    for cut in range(len(stream)):
        reader = new_reader()
        reader.feed(stream[:cut])
        reader.inbox.restart()
        last = reader.inbox.last_frame()
        again = [each for each in GOOD if HEADER.unpack_from(each)[2] > last]
        assert reader.feed(b"".join(again)) == ""
        assert (reader.downloaded, reader.inbox.outcome(READ)) == (b"abcdef", 1), cut


@pytest.mark.parametrize(
    ("data", "violation"),
    [
        (frame(Kind.REPLY, 2), "out of order"),
        (frame(Kind.REPLY, 0), "out of order"),
        (frame(Kind.ACK, 1), "out of order"),
        (frame(Kind.FAILURE, 1) * 2, "out of order"),
        (frame(Kind.FAILURE, 1, size=MAX_BODY_BYTES + 1), "too large"),
        (frame(Kind.DOWNLOAD, 1, subject=9, size=CHUNK_BYTES + 1), "too large"),
        (frame(Kind.DOWNLOAD, 1, b"1234567"), "not asked for"),
        (frame(Kind.DOWNLOAD, 1, b"12", offset=1), "not asked for"),
        (frame(Kind.DOWNLOAD, 1, b"1234") + frame(Kind.DOWNLOAD, 2, b"567", offset=4), "not asked"),
        (frame(Kind.DOWNLOAD, 1, b"12345") + frame(Kind.REPLY, 2), "too little data"),
        (frame(Kind.COMMANDS, 1), "unknown kind"),
        (frame(200, 1), "unknown kind"),
    ],
)
def test_a_bad_server_is_refused_and_nothing_after_that_counts(new_reader, data, violation):
    reader = new_reader()
    assert violation in reader.feed(data)
    count = len(reader.headers)
    assert violation in reader.feed(b"".join(GOOD))
    assert (len(reader.headers), reader.inbox.outcome(READ)) == (count, 0)


def test_a_failed_read_needs_no_data(new_reader):
    reader = new_reader()
    assert reader.feed(frame(Kind.REPLY, 1, b"no", offset=1)) == ""
    assert reader.inbox.outcome(READ) == 2


def test_a_download_that_was_given_up_halfway_writes_no_more(new_reader):
    reader, data = new_reader(), frame(Kind.DOWNLOAD, 1, b"abcdef") + frame(Kind.REPLY, 2)
    reader.feed(data[: HEADER.size + 2])
    reader.inbox.forget(READ)
    assert reader.feed(data[HEADER.size + 2 :]) == ""
    assert (reader.downloaded, reader.inbox.last_frame()) == (b"ab\0\0\0\0", 2)


@given(st.lists(st.tuples(st.sampled_from(frames.FROM_SERVER), st.integers(0, 3)), min_size=1))
def test_both_halves_agree_on_which_frames_are_in_order(new_reader, sent):
    stream, decoder, accepted = [frame(*each, subject=9) for each in sent], frames.Decoder(), 0
    with contextlib.suppress(ProtocolError):
        for header in stream:
            decoder.feed(header)
            accepted += 1
    reader = new_reader()
    reader.feed(b"".join(stream))
    assert reader.headers == stream[:accepted]
