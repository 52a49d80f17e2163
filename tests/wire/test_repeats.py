import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outboard.errors import ProtocolError
from outboard.wire.repeats import HISTORY_BYTES, MAX_UNPACKED_BYTES, Unpacker

pack = msgspec.msgpack.encode


def test_a_piece_counts_back_from_the_end_of_the_earlier_bodies():
    unpacker = Unpacker()
    assert unpacker.unpack(pack([b"abcdef"])) == b"abcdef"
    assert unpacker.unpack(pack([[4, 2], b"-", [6, 6]])) == b"cd-abcdef"
    assert unpacker.unpack(pack([[10, 3]])) == b"fcd"


@pytest.mark.parametrize(
    "pieces",
    [[[HISTORY_BYTES + 1, 1]], [[2, 3]], [[-1, 1]], ["text"], [[MAX_UNPACKED_BYTES] * 2, b"x"]],
)
def test_what_is_outside_the_history_or_too_large_is_refused(pieces):
    unpacker = Unpacker()
    for _ in range(8):
        unpacker.unpack(pack([bytes(MAX_UNPACKED_BYTES)]))
    with pytest.raises(ProtocolError):
        unpacker.unpack(pack(pieces))


@given(st.lists(st.binary(max_size=9) | st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_pieces_are_joined_unless_one_reaches_past_the_history(pieces):
    unpacker = Unpacker()
    history = unpacker.unpack(pack([b"abcde"]))
    if all(isinstance(each, bytes) or each[1] <= each[0] <= 5 for each in pieces):
        parts = (p if isinstance(p, bytes) else history[5 - p[0] :][: p[1]] for p in pieces)
        assert unpacker.unpack(pack(pieces)) == b"".join(parts)
    else:
        with pytest.raises(ProtocolError, match="were not sent"):
            unpacker.unpack(pack(pieces))


def test_a_body_that_is_cut_short_anywhere_is_refused():
    body = pack([b"abcdef", [0, 0], b"g"])
    for size in range(len(body)):
        with pytest.raises(ProtocolError, match="malformed"):
            Unpacker().unpack(body[:size])
