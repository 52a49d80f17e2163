"""The upload cache's commands, and its entries' names. The client's half is `weights.cpp`.

A client cannot know yet whether an upload will become a weight, and hashing every batch would slow
each step. So a key starts with a fingerprint, which reads only a few bytes. A piece is hashed only
if the server has listed its fingerprint.
"""

import hashlib
from typing import TypeAlias

from outboard.wire.plans import Count, Record

FINGERPRINT_BYTES = 4
KEY_BYTES = FINGERPRINT_BYTES + hashlib.sha256().digest_size
HINT_BYTES = 8  # The start of a key, as the Welcome lists it.
_SAMPLES, _WORD_BYTES, _MIXER = 8, 8, 0x9E3779B97F4A7C15


class Keep(Record, frozen=True, tag=35):
    """These bytes were one upload, and are weights. The upload cache is to have them."""

    slot: Count
    offset_bytes: Count
    size_bytes: Count


class SetAside(Record, frozen=True, tag=36):
    """These bytes were one upload, and may turn out to be weights."""

    number: Count
    slot: Count
    offset_bytes: Count
    size_bytes: Count


class KeepAside(Record, frozen=True, tag=37):
    number: Count


class DropAside(Record, frozen=True, tag=38):
    """Forget all that was set aside."""


KeepCommand: TypeAlias = Keep | SetAside | KeepAside | DropAside


def key_of(piece: bytes | memoryview) -> bytes:
    mixed, last = len(piece), len(piece) - _WORD_BYTES
    for sample in range(_SAMPLES if last >= 0 else 0):
        start = last * sample // (_SAMPLES - 1)
        word = int.from_bytes(piece[start : start + _WORD_BYTES], "little")
        mixed = (mixed ^ word) * _MIXER % 2**64
        mixed ^= mixed >> 32
    return mixed.to_bytes(8, "little")[:FINGERPRINT_BYTES] + hashlib.sha256(piece).digest()
