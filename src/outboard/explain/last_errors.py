"""Tell the kind of the errors with which a log ends, where they show no sign."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from outboard.explain import signs
from outboard.explain.causes import CAUSES
from outboard.explain.causes.base import Weight
from outboard.explain.evidence import NEW_MESSAGE, Evidence, Stretch
from outboard.explain.kinds import KINDS, Kind
from outboard.explain.lines import Lines, squeeze

_MAX_ERRORS = 40
_MESSAGE_BYTES = 400  # Of squeezed text.
_FRAME_LINES = 40
_HEAD = re.compile(
    r"(^|[^\w-])(([\w.]*(Error|Exception)|error|ERROR|fatal|FATAL|what\(\)) ?: |\[E[]:])"
    r"|^!!! Exception during processing|Exception Message:|^Error occurred when executing"
)
_WARNING = re.compile(r"(?i:warn)|\b(INFO|DEBUG)\b|\[W[]:\d]|^W\d{4} |: [WI] ")
# Python's own messages quote names and values, in which any topic may stand.
_QUOTES_THE_PROGRAM = re.compile(
    r"(Key|Name|UnboundLocal|Syntax|Type)Error: |object has no attribute|invalid literal"
    r"|FileNotFoundError: .*[/\\]"
)
_FRAME = re.compile(r'File "?\S+\.py|\.py\S* in |\.py:\d+ in ')
# A name in camel case has several words, and a library's starts after its `lib`.
_WORD = re.compile(r"\blib|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|-")


@dataclass(frozen=True)
class _Message:
    squeezed: bytes
    word_starts: frozenset[int]

    def has(self, words: str) -> bool:
        """They must start where a word does: `prism1` has no `sm#`."""
        pattern = signs.compiled(words)
        return any(pattern.match(self.squeezed, start) for start in self.word_starts)


def of_known_kinds(lines: Lines, first: int, stretch: Stretch) -> Iterator[Evidence]:
    """Yield the errors from this line on, latest first, that are of some kind."""
    errors = (at for at in range(len(lines) - 1, first - 1, -1) if _is_error(lines, at))
    for index in itertools.islice(errors, _MAX_ERRORS):
        message = _message(lines, index)
        if kind := next((kind for kind in KINDS if _fits(kind, message, lines, index)), None):
            yield stretch.of_cause(CAUSES[kind.cause], Weight.SYMPTOM, index)


def _is_error(lines: Lines, index: int) -> bool:
    body = lines.body(index)
    head = _HEAD.search(body)
    if not head or _WARNING.search(body[: head.end()]) or _QUOTES_THE_PROGRAM.search(body):
        return False
    return not (
        signs.is_source(lines, index, body)
        or signs.GOES_ON.search(lines.around(index, 0, 1))
        or _WARNING.match(lines.head(index))
    )


def _message(lines: Lines, index: int) -> _Message:
    """It may be wrapped, or stand under its heading."""
    parts = [lines.body(index)]
    for at in range(index + 1, len(lines)):
        body = lines.body(at)
        has_ended = not body and not lines.body(at - 1).endswith(":")
        is_another = NEW_MESSAGE.match(body) or _HEAD.match(body) or _WARNING.search(body[:40])
        if (
            has_ended
            or is_another
            or _FRAME.search(body)
            or sum(map(len, parts)) > 2 * _MESSAGE_BYTES
        ):
            break
        parts.append(body)
    words = [squeeze(word.encode()) for word in _WORD.findall(" ".join(parts))]
    starts = frozenset(itertools.accumulate(map(len, words), initial=0))
    return _Message(b"".join(words)[:_MESSAGE_BYTES], starts)


def _fits(kind: Kind, message: _Message, lines: Lines, index: int) -> bool:
    return (
        all(map(message.has, kind.topics))
        and not (kind.unless and message.has(kind.unless))
        and not (kind.is_of_packages and _is_raised_by_the_program(lines, index))
    )


def _is_raised_by_the_program(lines: Lines, index: int) -> bool:
    above = lines.around(index - 1, _FRAME_LINES, 0).splitlines()
    # A package answers for a name that it lacks from its `__getattr__`, whoever asked.
    frames = [line for line in above if _FRAME.search(line) and "getattr" not in line]
    if not frames:
        return any("most recent call last" in line for line in above)
    return "-packages" not in frames[-1]
