"""The upload cache's commands, and its entries' names. The client's half is `weights.cpp`.

A client cannot know yet whether an upload will become a weight, and hashing every batch would slow
each step. So a key starts with a fingerprint, which reads only a few bytes. A piece is hashed only
if the server has listed its fingerprint.
"""

import hashlib
from typing import TypeAlias

from outboard.wire.commands import Command
from outboard.wire.plans import Count

FINGERPRINT_BYTES = 4
KEY_BYTES = FINGERPRINT_BYTES + hashlib.sha256().digest_size
HINT_BYTES = 8  # The start of a key, as the Welcome lists it.
FINGERPRINT_SAMPLES, FINGERPRINT_MIXER = 8, 0x9E3779B97F4A7C15
_WORD_BYTES = 8


class Keep(Command, frozen=True, tag=35):
    """These bytes were one upload, and are weights. The upload cache is to have them."""

    slot: Count
    offset_bytes: Count
    size_bytes: Count


class SetAside(Command, frozen=True, tag=36):
    """These bytes were one upload, and may turn out to be weights."""

    number: Count
    slot: Count
    offset_bytes: Count
    size_bytes: Count


class KeepAside(Command, frozen=True, tag=37):
    number: Count


class DropAside(Command, frozen=True, tag=38):
    """Forget all that was set aside."""


KeepCommand: TypeAlias = Keep | SetAside | KeepAside | DropAside


def key_of(piece: bytes | memoryview) -> bytes:
    mixed, last = len(piece), len(piece) - _WORD_BYTES
    for sample in range(FINGERPRINT_SAMPLES if last >= 0 else 0):
        start = last * sample // (FINGERPRINT_SAMPLES - 1)
        word = int.from_bytes(piece[start : start + _WORD_BYTES], "little")
        mixed = (mixed ^ word) * FINGERPRINT_MIXER % 2**64
        mixed ^= mixed >> 32
    return mixed.to_bytes(8, "little")[:FINGERPRINT_BYTES] + hashlib.sha256(piece).digest()
