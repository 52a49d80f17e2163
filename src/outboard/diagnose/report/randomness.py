"""Tell a key from a long name. A name is made of words, however they are joined."""

import functools
import itertools
import re
from collections.abc import Iterator
from pydoc_data.topics import topics

from outboard.explain.causes import CAUSES

MIN_CHARS = 16
_MIN_MIXED_CHARS = 12  # For a run of letters and digits with nothing between them.
_MAX_NUMBER_DIGITS = 20  # Those of a 64-bit number.
_CANDIDATE = re.compile(rf"[\w+/=~%.-]{{{_MIN_MIXED_CHARS},}}", re.ASCII)
_PIECE = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
# Addresses, mangled C++ names, GPUs, times, builds, versions, names in a traceback, and classes.
_HARMLESS = re.compile(
    r"0x[0-9a-f]{1,16}\b|\b_Z[A-Z0-9]\w+|\b(GPU|MIG)-[0-9a-f-]{36}|\d{4}-\d\d-\d\dT\d\d"
    r"|x86[_-]64|aarch64|\b(sm|cp|cu|fp|bf|py)_?\d{1,3}(?![A-Za-z0-9])|c10d?(?![A-Za-z0-9])"
    r"|\b\d{1,5}(\.\d{1,5})+|\b\w{1,60}\.py\b|(?<=\d, in )\w+"
    r"|\b[A-Z][A-Za-z0-9]{0,40}(Error|Exception|Warning|Model|Config|Tokenizer|Pipeline|Output"
    r"|Attention|Layer|Block|Encoder|Decoder|Norm|CausalLM|Generation|Classification|Conv\dd)\b"
)


def _triples(word: str) -> list[str]:
    return [word[at : at + 3] for at in range(len(word) - 2)]


@functools.cache
def _usual_triples() -> frozenset[str]:
    """Return the letter triples of Python's own manual, and of GPU error messages."""
    text = " ".join([*topics.values(), *map(repr, CAUSES.values())]).lower()
    return frozenset(each for word in set(re.findall("[a-z]{3,}", text)) for each in _triples(word))


def _is_word(piece: str) -> bool:
    triples = _triples(piece.lower())
    if not piece.isalpha() or not triples or re.fullmatch("[a-f]+|[A-F]+", piece):
        return False
    return sum(each in _usual_triples() for each in triples) >= 0.7 * len(triples)


def _is_made_of_words(text: str) -> bool:
    pieces = _PIECE.findall(text)
    in_words = sum(len(piece) for piece in pieces if _is_word(piece))
    return 2 * in_words >= len(text) and (len(pieces) <= 3 or len(text) >= 3 * len(pieces))


def _is_key(text: str) -> bool:
    parts = re.findall(r"[A-Za-z0-9]+", text)
    letters, longest = "".join(parts), max(parts, key=len)
    if letters.isdigit():
        return len(longest) > _MAX_NUMBER_DIGITS
    if len(_PIECE.findall(longest)) >= 4 and len(longest) >= _MIN_MIXED_CHARS:
        return True
    if len(_PIECE.findall(text)) >= 6 and letters not in (letters.lower(), letters.upper()):
        return len(text) >= _MIN_MIXED_CHARS
    is_one_case = letters.isalpha() and (letters.islower() or letters.isupper())
    return len(longest if is_one_case else letters) >= MIN_CHARS


def random_spans(text: str) -> Iterator[tuple[int, int]]:
    """A key may hold slashes and hyphens, so parts that are not words are judged together."""
    text = _HARMLESS.sub(lambda found: " " * len(found[0]), text)
    for candidate in _CANDIDATE.finditer(text):
        parts = re.compile(r"[A-Za-z0-9]+").finditer(text, *candidate.span())
        for is_wordy, group in itertools.groupby(parts, lambda part: _is_made_of_words(part[0])):
            run = list(group)
            if not is_wordy and _is_key(text[run[0].start() : run[-1].end()]):
                yield run[0].start(), run[-1].end()
