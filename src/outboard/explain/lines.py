"""A log's lines: what launchers and loggers put before them, and what that tells."""

import bisect
import functools
import itertools
import re
import string
from typing import TypeAlias

MAX_LINE_BYTES = 4000  # No more of a line is quoted or examined, though all of it is searched.
Moment: TypeAlias = tuple[float, ...]  # Month, day, hour, minute, second. Most logs give no year.

_ESCAPES = re.compile(
    rb"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)"
)
_PREFIXES = (
    rb"\[(?:rank|default) ?\d+\]:? ?",  # torchrun
    rb"\[\d+,\d+\]<std\w+>: ?",  # Open MPI
    rb"\[\d{1,5}\] ",  # MPICH
    rb" {0,4}\d{1,5}: ",  # srun
    rb"(?:[a-z][a-z.-]{0,30}+\d[\w.-]{0,60}+(?: \d{1,5})?|\d+\.\d+\.\d+\.\d+): ",  # PALS, pdsh
    rb"\((?:\w[\w.]* (?:rank=\d+ |[A-Z]{2}\d+ )?)?pid=\d+[^)\n]{0,80}\) ?",  # Ray, vLLM
    rb"(?:ERROR|WARNING|INFO) \d\d-\d\d [\d:]{8} \[?[\w./]{1,60}:\d+\] ",  # vLLM
    rb"[a-z][\w.-]{1,60}+(?<=\d) ++\| ",  # Docker Compose
    rb"\[[\d-]{10} [\d:]{8}(?: [A-Z]{2}\d{1,5}){1,4}\] ",  # SGLang
    rb"(?:[A-Z][a-z]{2} [ \d]\d [\d:]{8} [\w.-]{1,60} )[\w.-]{1,30}\[\d{1,8}\]: ",  # journald
    rb"\w{8} \[rank=\d+\] \|\| ",  # Determined
    rb"- [\w.]{1,60} - (?:ERROR|CRITICAL) - ",  # After the time, in the logging cookbook's format.
    rb"\[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d[.,\d]{0,10}(?:Z|[+-]\d\d:?\d\d)?\]?:? ?",
    rb"\[?\d\d:\d\d:\d\d[.,\d]{0,10}\]? ",
)
_AT_START = re.compile(rb"(?:%b){1,5}+" % b"|".join(_PREFIXES))
_AFTER_BREAK = re.compile(rb"\n" + _AT_START.pattern)
_RANKS = tuple(
    map(
        re.compile,
        (
            r"\[(?:rank|default)[ =]?(\d+)\]",
            r"\[\d+,(\d+)\]<std",
            r"^(?:[\w.-]+ | *)(\d{1,5}): ",
            r"^\[(\d{1,5})\] ",
            r"\bRank (\d+)\]",
        ),
    )
)
_MOMENT = re.compile(
    r"(?:\d{4}[-/](\d\d)[-/](\d\d)[T _]|\b[EWIF](\d\d?)(\d\d) |[A-Z] (\d\d)-(\d\d) )"
    r"(\d\d):(\d\d):(\d\d(?:[.,]\d+)?)"
)
_KEPT = (string.ascii_letters + string.digits + "-").encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))
_LOWER = bytes(range(256)).lower()


def without_escapes(data: bytes) -> bytes:
    """Drop what a terminal would not show: its escape codes, and NULs, as a network disk leaves."""
    data = data.replace(b"\0", b"")
    # One byte is found far more quickly than several.
    starts = (b"\x1b", b"\\u001b", b"#033", b"^[")
    has_any = any(start[0] in data and start in data for start in starts)
    return _ESCAPES.sub(b"", data) if has_any else data


def squeeze(data: bytes) -> bytes:
    """Keep letters, digits and hyphens, so that no wrapping, border or quoting hides a message."""
    return data.translate(_LOWER, _DROPPED)


def squeeze_lines(data: bytes) -> bytes:
    return squeeze(_AFTER_BREAK.sub(b"", b"\n" + data))


def _body(line: bytes) -> bytes:
    prefix = _AT_START.match(line)
    return line[prefix.end() :] if prefix else line


def _text(data: bytes) -> str:
    return data[:MAX_LINE_BYTES].decode(errors="replace").rstrip()


class Lines:
    """A stretch of a log. What a progress bar overwrote with a carriage return is a line too."""

    def __init__(self, data: bytes, first_number: int, ends_log: bool = False) -> None:
        self.ends_log = ends_log
        self._lines, self._first_number = data.splitlines(keepends=True), first_number
        self._bodies = list(map(_body, self._lines))
        pieces = list(map(squeeze, self._bodies))
        self.squeezed = b"".join(pieces)
        self._starts = [0, *itertools.accumulate(map(len, pieces))]

    def __len__(self) -> int:
        return len(self._lines)

    def index_at(self, squeezed_offset: int) -> int:
        return bisect.bisect_right(self._starts, squeezed_offset) - 1

    def offset_of(self, index: int) -> int:
        return self._starts[min(index, len(self))]

    def split_at(self, squeezed_offset: int) -> tuple[bytes, bytes]:
        """Return what comes before that letter in its line, and the rest."""
        index = self.index_at(squeezed_offset)
        body, wanted = self._bodies[index], squeezed_offset - self._starts[index] + 1
        low = high = 0
        while wanted > 0:  # Each piece has at most the letters that are still wanted.
            low, high = high, high + max(wanted, 1)
            wanted -= len(squeeze(body[low:high]))
        return body[max(high - 1 - MAX_LINE_BYTES // 2, 0) : high - 1], body[high - 1 :][
            : MAX_LINE_BYTES // 2
        ]

    @functools.cached_property
    def _numbers(self) -> list[int]:
        ends = (line.endswith(b"\n") for line in self._lines)
        return list(itertools.accumulate(ends, initial=self._first_number))

    def number(self, index: int) -> int:
        return self._numbers[index]

    def body(self, index: int) -> str:
        return _text(self._bodies[index]) if 0 <= index < len(self) else ""

    def around(self, index: int, before: int, after: int) -> str:
        return "\n".join(map(self.body, range(max(index - before, 0), index + after + 1)))

    def head(self, index: int) -> str:
        """The line's start, with its prefixes."""
        return _text(self._lines[index][:200])

    def rank(self, index: int) -> int | None:
        start = self.head(index)
        return next((int(m[1][:9]) for rank in _RANKS if (m := rank.search(start))), None)

    def moment(self, index: int) -> Moment | None:
        if found := _MOMENT.search(self.head(index)):
            return tuple(float(part.replace(",", ".")) for part in found.groups() if part)
        return None
