"""Every bit pattern comes back from a packed upload, and a malformed one takes no memory."""

import contextlib

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from outboard.errors import ProtocolError
from outboard.wire.frames import CHUNK_BYTES
from outboard.wire.packing import HEADER, Form, Method, form_of, pack, unpack

RANDOM = np.random.default_rng(0)


def test_any_bits_come_back_by_every_method():
    methods = set()

    @settings(max_examples=300)
    @given(
        form=st.builds(
            Form,
            st.sampled_from([1, 2, 4, 8, 16]),
            st.booleans(),
            st.integers(1, 4),
            st.sampled_from([1, 2, 7, 1024, 1 << 33]),
            st.lists(st.sampled_from([1, 3, 150, 20_000, 1 << 33]), max_size=3).map(tuple),
        ),
        count=st.sampled_from([1, 2, 5, 3000, 20_001]),
        distinct=st.sampled_from([1, 2, 256, 257, 1024, 5000]),
        zero_bytes=st.integers(0, 7),
        is_periodic=st.booleans(),
        chunks_before=st.integers(0, 9000),
    )
    def check(form, count, distinct, zero_bytes, is_periodic, chunks_before):
        values = RANDOM.integers(0, 256, (distinct, form.item_bytes), np.uint8)
        values[:, : min(zero_bytes, form.item_bytes - 1)] = 0
        values[0], values[-1, -1] = 0xFF, 0x80  # A NaN with a payload, and the sign bit.
        picks = np.arange(count) if is_periodic else RANDOM.integers(0, distinct, count)
        piece = values[picks % distinct].tobytes()
        if body := pack(piece, chunks_before * CHUNK_BYTES, form):
            methods.add(body[0])
            assert len(body) < len(piece) and unpack(body) == piece

    check()
    assert methods == set(Method)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_normalized_picture_takes_less_than_its_pixels(channels_last):
    pixels = RANDOM.integers(-3, 4, (4, 3, 150, 150)).cumsum(-1) % 256
    means = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
    images = ((pixels / 255 - means) / 0.225).astype(np.float32)
    images = np.ascontiguousarray(images.transpose(0, 2, 3, 1) if channels_last else images)
    data, form = images.tobytes(), form_of(4, True, images.shape, [n // 4 for n in images.strides])
    for start in (0, 400_000):
        piece = data[start : start + 400_000]
        body = pack(piece, start, form)
        assert unpack(body) == piece and len(body) < len(piece) / 8


def test_noise_is_passed_over():
    assert pack(RANDOM.bytes(CHUNK_BYTES), 0, Form(4, True, 1, 1, (1,))) == b""


def body(size=8, width=4, channels=1, run=1, lag=0, method=Method.PLAIN, data=bytes(8)):
    return HEADER.pack(method, size, width, channels, run, 0, lag, 0, 0) + zstandard.compress(data)


@pytest.mark.parametrize(
    ("malformed", "cause"),
    [
        (body(data=bytes(1 << 26)), "does not hold the 8 bytes"),
        (body(CHUNK_BYTES + 4, data=bytes(CHUNK_BYTES + 4)), "the limit is"),
        (body(method=Method.TABLES), "does not hold"),
        (body(width=3), "items of 3"),
        (body(channels=0), "0 channels"),
        (body(run=0), "runs of 0"),
        (body(lag=1 << 31), "a lag of"),
        (body(method=9), "not a valid Method"),
        (body()[:-2], "malformed"),
        (body() + b"more", "malformed"),
        (b"", "malformed"),
    ],
    ids=range(11),
)
def test_a_malformed_body_is_refused(malformed, cause):
    assert unpack(body()) == bytes(8)
    with pytest.raises(ProtocolError, match=cause):
        unpack(malformed)


@given(at=st.integers(0, 60), byte=st.integers(0, 255))
def test_a_damaged_body_is_refused_or_stays_within_the_limit(at, byte):
    damaged = bytearray(pack(bytes(range(8)) * 4000, 0, Form(4, True, 3, 10, (1, 5, 10))))
    damaged[at % len(damaged)] = byte
    with contextlib.suppress(ProtocolError):
        assert len(unpack(bytes(damaged))) <= CHUNK_BYTES
