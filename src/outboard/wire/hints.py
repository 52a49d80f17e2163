"""The names of the upload cache's entries. `csrc/weights.cpp` has the fingerprint too.

A client cannot know yet whether an upload will become a weight, and hashing every batch would slow
each step. So a key starts with a fingerprint, which reads only a few bytes. A piece is hashed only
if the server has listed its fingerprint.
"""

import hashlib

FINGERPRINT_BYTES = 4
KEY_BYTES = FINGERPRINT_BYTES + hashlib.sha256().digest_size
HINT_BYTES = 8  # The start of a key, as the Welcome lists it.
_SAMPLES, _WORD_BYTES, _MIXER = 8, 8, 0x9E3779B97F4A7C15


def key_of(piece: bytes | memoryview) -> bytes:
    mixed, last = len(piece), len(piece) - _WORD_BYTES
    for sample in range(_SAMPLES if last >= 0 else 0):
        start = last * sample // (_SAMPLES - 1)
        word = int.from_bytes(piece[start : start + _WORD_BYTES], "little")
        mixed = (mixed ^ word) * _MIXER % 2**64
        mixed ^= mixed >> 32
    return mixed.to_bytes(8, "little")[:FINGERPRINT_BYTES] + hashlib.sha256(piece).digest()
