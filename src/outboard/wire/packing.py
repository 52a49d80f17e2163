"""Pack a piece of an upload, without loss. This is the body of a PACKED_UPLOAD frame.

It is a header, and then one zstd frame. What that holds depends on the method:

    PLAIN    the bytes
    PLANES   every item's first byte, then every item's second, and so on
    TABLES   for each channel a table of 256 items; then one byte for each item, which is its place
             in its channel's table. For each lag in turn, the byte that far back is subtracted.

A normalized photograph has at most 256 values in each channel. An item is like the one to its left,
the one above it and the one in the channel before, and those are the lags.
"""

import enum
import struct
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from outboard.errors import ProtocolError
from outboard.wire.frames import CHUNK_BYTES

# Method, bytes, item bytes, channels, run, first item, and three lags. A lag of 0 is none.
HEADER = struct.Struct("<BIBBQQIII")
LAGS = 3
MAX_CHANNELS = 4
MAX_RUN = 1 << 40
TABLE_ITEMS = 256
WORTH_SENDING = 0.92  # Of the size before packing.
_ITEM_BYTES = (1, 2, 4, 8)
_SAMPLE_BYTES, _SAMPLES = 4 << 10, 4
_HASH_BITS, _HASH_TRIES = 20, 32
_MIXER = 0x9E3779B97F4A7C15

Items = NDArray[np.unsignedinteger]


class Method(enum.IntEnum):
    PLAIN = 0
    PLANES = 1
    TABLES = 2


class Form(NamedTuple):
    """A tensor's items in memory: `run` of one channel, then as many of the next, in a cycle."""

    item_bytes: int
    is_floating: bool
    channels: int
    run: int
    lags: tuple[int, ...]


def form_of(item_bytes: int, is_floating: bool, sizes: list[int], strides: list[int]) -> Form:
    """For a dense tensor. A picture has three or four channels."""
    dims = sorted((stride, size) for size, stride in zip(sizes, strides, strict=True) if size > 1)
    found = [(size, stride) for stride, size in dims if size in (3, 4) and len(dims) >= 3]
    channels, run = found[0] if found else (1, 1)
    return Form(item_bytes, is_floating, channels, run, tuple(dim[0] for dim in dims[:LAGS]))


def pack(piece: bytes, start: int, form: Form) -> bytes:
    """Return nothing for a piece that will not shrink. It is `start` bytes into its tensor."""
    width, channels, run = min(form.item_bytes, _ITEM_BYTES[-1]), form.channels, form.run
    items, first = np.frombuffer(piece, f"<u{width}"), start // width
    compress = zstandard.ZstdCompressor(1).compress
    sample, lags = _sample(items), [0] * LAGS
    is_few = len(_distinct(sample)) <= channels * TABLE_ITEMS
    if is_few and (found := _tables(items, first, form)):
        method, (tables, places) = Method.TABLES, found
        least = len(compress(_sample(places).tobytes()))
        for nth, lag in enumerate(lag for lag in form.lags if lag < len(places)):
            differences = np.concatenate([places[:lag], places[lag:] - places[:-lag]])
            if (size := len(compress(_sample(differences).tobytes()))) < least:
                least, places, lags[nth] = size, differences, lag
        payload = tables.tobytes() + places.tobytes()
    else:
        plain, planes = (len(compress(data)) for data in (sample.tobytes(), _planes(sample)))
        if min(plain, planes) > WORTH_SENDING * sample.nbytes:
            return b""
        method = Method.PLAIN if plain <= planes else Method.PLANES
        payload = piece if method is Method.PLAIN else _planes(items)
    body = HEADER.pack(method, len(piece), width, channels, run, first, *lags) + compress(payload)
    return body if len(body) <= WORTH_SENDING * len(piece) else b""


def unpack(body: bytes) -> memoryview:
    try:
        code, size, width, channels, run, first, *lags = HEADER.unpack_from(body)
        method, frame = Method(code), body[HEADER.size :]
        if not (size <= CHUNK_BYTES and width in _ITEM_BYTES and size % width == 0):
            raise ValueError(f"it has {size} bytes in items of {width}; the limit is {CHUNK_BYTES}")
        if not (1 <= channels <= MAX_CHANNELS and 1 <= run <= MAX_RUN):
            raise ValueError(f"it has {channels} channels in runs of {run}")
        count, table_items = size // width, channels * TABLE_ITEMS
        if max(lags) > count:
            raise ValueError(f"it has a lag of {max(lags)} among {count} items")
        expected = table_items * width + count if method is Method.TABLES else size
        if zstandard.frame_content_size(frame) != expected:
            raise ValueError(f"it does not hold the {expected} bytes that its header says")
        payload = zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except (struct.error, ValueError, zstandard.ZstdError) as error:
        raise ProtocolError(f"A packed upload is malformed: {error}.") from error
    if method is Method.PLAIN:
        return memoryview(payload)
    if method is Method.PLANES:
        planes = np.frombuffer(payload, np.uint8).reshape(width, count)
        return np.stack(list(planes), axis=1).ravel().data
    tables = np.frombuffer(payload, f"<u{width}", table_items)
    places = np.frombuffer(payload, np.uint8, offset=tables.nbytes)
    for lag in filter(None, lags):
        rows = np.pad(places, (0, -count % lag)).reshape(-1, lag)
        places = rows.cumsum(axis=0, dtype=np.uint8).ravel()[:count]
    found = tables.take(_channel_of_each(count, first, channels, run) * TABLE_ITEMS + places)
    return found.view(np.uint8).data


def _sample(items: Items) -> Items:
    length = _SAMPLE_BYTES // items.itemsize
    if len(items) <= _SAMPLES * length:
        return items
    starts = np.linspace(0, len(items) - length, _SAMPLES, dtype=int)
    return np.concatenate([items[at : at + length] for at in starts])


def _planes(items: Items) -> bytes:
    return items.view(np.uint8).reshape(-1, items.itemsize).T.tobytes()


def _distinct(items: Items) -> Items:
    """np.unique takes several times as long, in the releases where it hashes."""
    ordered = np.sort(items)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def _channel_of_each(count: int, first: int, channels: int, run: int) -> NDArray[np.uint16]:
    channel, into_run = divmod(first % (channels * run), run)
    ends = np.minimum(np.arange(run - into_run, count + run, run), count)
    cycle = np.roll(np.arange(channels, dtype=np.uint16), -channel)
    return np.repeat(
        np.tile(cycle, len(ends) // channels + 1)[: len(ends)], np.diff(ends, prepend=0)
    )


def _places_among(items: Items, values: Items) -> NDArray[np.uint16] | None:
    """Look each item up by a hash that tells the values apart. A search would be far slower."""
    for attempt in range(_HASH_TRIES):
        mixer = np.uint64(pow(_MIXER, attempt + 1, 1 << 64))
        hashes = (values.astype(np.uint64) * mixer) >> np.uint64(64 - _HASH_BITS)
        if len(_distinct(hashes)) == len(values):
            places = np.zeros(1 << _HASH_BITS, np.uint16)
            places[hashes] = np.arange(len(values))
            each = np.multiply(items, mixer, dtype=np.uint64)
            each >>= np.uint64(64 - _HASH_BITS)
            return places.take(each.view(np.int64))
    return None


def _tables(items: Items, first: int, form: Form) -> tuple[Items, Items] | None:
    """Return the tables and each item's place, unless a channel has too many values."""
    values = _distinct(items)
    if len(values) > form.channels * TABLE_ITEMS:
        return None
    if form.is_floating:  # As bits, the negative ones come last, and in reverse.
        is_negative = values.view(f"<i{values.itemsize}") < 0
        values = np.concatenate([values[is_negative][::-1], values[~is_negative]])
    if (overall := _places_among(items, values)) is None:
        return None
    channel = _channel_of_each(len(items), first, form.channels, form.run)
    keys = (channel * np.uint16(len(values)) + overall).astype(np.intp)
    is_used = np.zeros((form.channels, len(values)), bool)
    is_used.ravel()[keys] = True
    if is_used.sum(axis=1).max() > TABLE_ITEMS:
        return None
    tables = np.zeros((form.channels, TABLE_ITEMS), values.dtype)
    for table, used in zip(tables, is_used, strict=True):
        table[: used.sum()] = values[used]
    return tables, (is_used.cumsum(axis=1) - 1).astype(np.uint8).take(keys)
