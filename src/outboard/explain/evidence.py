"""What a log shows: signs of causes, and Python exceptions that are no such sign."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from outboard.explain import memory, signs, silences
from outboard.explain.causes import CAUSES
from outboard.explain.causes.base import Cause, Weight
from outboard.explain.lines import Lines, Moment

TRACEBACK = b"mostrecentcalllast"
MAX_TRACEBACK_LINES = 30
_MAX_EXCEPTIONS = 40  # In one stretch.
_MESSAGE_LINES = 8
_AROUND_BYTES = 6000, 1500  # Of squeezed text, before and after a sign.
_MOMENT_LINES = 60  # How far from a line a time is still taken for its own.
_EXCEPTION = re.compile(r"(?:E +)?([\w.]*(?:Error|Exception))(?::|$)")
# Right under a traceback's frames, a class of any name is one.
_ANY_CLASS = re.compile(r"(?!KeyboardInterrupt|SystemExit)(\w+\.)*[A-Z][a-z]+[A-Z]\w*(: |$)")
_LOOKS_LIKE_ONE = re.compile(rb"error|exception|pyline")
_LAST_FRAME = re.compile(r' +File ".*", line \d')
_FRAME = re.compile(r'File ".*", line \d|most recent call last|\.py:\d+ in |^-+> \d', re.MULTILINE)
_CHAINED = re.compile("During handling of the above|above exception was the direct cause")
# These only say that another process failed, or that a link to it did.
_SECOND_HAND = re.compile(
    r"ChildFailed|ProcessExited|ProcessRaised|CalledProcess|SignalExc|Dist\w*Error|Rendezvous"
    r"|BrokenP|EOFError|(?<!requests.exceptions.)Connection\w*Error|TimeoutError|Ray\w*Error|"
    r"Actor\w*Error|Engine\w*Error"
    r"|exited unexpectedly|[Ee]ngine (core|process)|NCCL|[Gg]loo|CUDA error|Caught \w+ in "
    r"|TimeoutExpired|BrokenProcessPool|WorkerCrashed|UncompletedJob|Worker\w*(Failed|Error)"
    r"|WorkerProc|[Ss]erver process|is killed by signal"
)
NEW_MESSAGE = re.compile(
    r"Traceback|==> |\[?[EWI]\d{0,4} |srun|slurmstepd|=>> PBS|Killed|Segmentation|Exception ignored"
    r"|\[?(ERROR|WARNING)[]:]|\[launch\.py|\S+: line \d|mpirun|-{20}|.*(NCCL INFO|sigkill_handler)"
)
_COUNTS = re.compile(r"world_size=(\d{1,9}), worker_count=(\d{1,9})")
_WARNING = re.compile(r"Warning: |\bWARN(ING)?\b(?! )|^\[?W\d{0,4} ")
_WARNING_HEAD = re.compile(r"\bWARNING \d\d-\d\d |\bwarning: |: W \w+/")


@dataclass(frozen=True)
class Evidence:
    cause: Cause | None  # None is an ordinary exception.
    weight: Weight
    file: str
    line: int
    text: str
    rank: int | None
    moment: Moment | None
    is_warning: bool = False
    figures: memory.Figures | None = None
    traceback: str = ""
    is_tentative: bool = False  # It was printed, not raised, and the job may have gone on.
    undone_by: str = ""  # Its sign's.
    surroundings: bytes = b""  # Squeezed. They tell which program it was.


def has_too_many_workers(text: str) -> bool:
    counts = _COUNTS.search(text)
    return counts is not None and int(counts[2]) > int(counts[1])


class Stretch:
    """Part of a file. Only what starts between two squeezed offsets counts: the rest is context."""

    def __init__(self, lines: Lines, start: int, end: int, file: str, rank: int | None) -> None:
        self._lines, self._start, self._end = lines, start, end
        self._file, self._rank = file, rank

    def evidence(self, rules: list[signs.Rule]) -> Iterator[Evidence]:
        for rule in rules:
            for index, text in signs.places(rule, self._lines, self._start, self._end):
                yield self._of_sign(rule, index, text)
        if TRACEBACK in self._lines.squeezed:
            yield from self._exceptions(rules)

    def _place(self, index: int, text: str) -> tuple[str, int, str, int | None, Moment | None]:
        lines, rank = self._lines, self._lines.rank(index)
        moment = lines.moment(index)
        # A launcher reports a death just after it, so a later time is nearer than an earlier one.
        for step in (1, -1):
            for other in range(index, index + step * _MOMENT_LINES, step):
                if moment or not 0 <= other < len(lines) or lines.body(other).startswith("==> "):
                    break
                moment = lines.moment(other)
        return self._file, lines.number(index), text, self._rank if rank is None else rank, moment

    def _of_sign(self, rule: signs.Rule, index: int, text: str) -> Evidence:
        cause, figures = rule.cause, None
        if cause.id == "cuda-oom":
            figures = memory.figures_in(text + self._lines.around(index + 1, 0, 5 * _MESSAGE_LINES))
            if figures and figures.kind == "held-by-others":
                cause = CAUSES["gpu-held-by-others"]
        weight = rule.weight
        if has_too_many_workers(text):
            cause, weight = CAUSES["world-size-mismatch"], Weight.CAUSE
        lines = self._lines
        where = silences.places_after(lines, index) if rule.sign.last_before else []
        place = self._place(index, "\n".join([text, *where]))
        is_warning = bool(
            _WARNING.search(lines.body(index))
            or _WARNING_HEAD.search(lines.head(index))
            or lines.body(index - 1).endswith("Warning:")
        )
        message = f"{lines.around(index, 3, 0)}\n{text}"
        is_raised = not is_warning and (signs.RAISED.search(message) or "NCCL WARN" in message)
        can_pass = rule.cause.is_survivable or (is_warning and cause.id == "collective-timeout")
        # After torch's own warning a job does go on, but on the CPU.
        is_tentative = can_pass and not is_raised and "CUDA initialization" not in message
        return Evidence(
            cause,
            weight,
            *place,
            is_warning,
            figures,
            is_tentative=is_tentative,
            undone_by=rule.sign.undone_by,
            surroundings=self._surroundings(index, text),
        )

    def of_cause(self, cause: Cause, weight: Weight, index: int) -> Evidence:
        text = self._lines.body(index)
        place = self._place(index, text)
        return Evidence(cause, weight, *place, surroundings=self._surroundings(index, text))

    def _surroundings(self, index: int, text: str) -> bytes:
        (before, after), at = _AROUND_BYTES, self._lines.offset_of(index)
        return self._lines.squeezed[max(at - before, 0) : at + after + len(text)]

    def _exceptions(self, rules: list[signs.Rule]) -> Iterator[Evidence]:
        for index in itertools.islice(self._exception_lines(), _MAX_EXCEPTIONS):
            if traceback := self._traceback_if_ordinary(index, rules):
                place = self._place(index, self._lines.body(index))
                yield Evidence(None, Weight.CAUSE, *place, traceback=traceback)

    def _exception_lines(self) -> Iterator[int]:
        lines, last = self._lines, -1
        for match in _LOOKS_LIKE_ONE.finditer(lines.squeezed, self._start, self._end):
            index = lines.index_at(match.start())
            if index != last and _EXCEPTION.match(lines.body(index)):
                yield index
            elif index != last and _LAST_FRAME.match(lines.body(index)):
                yield from self._class_under(index)
            last = index

    def _class_under(self, frame: int) -> Iterator[int]:
        for index in range(frame + 1, frame + 4):  # Its source and a line of carets may be between.
            body = self._lines.body(index)
            if _ANY_CLASS.match(body) and not _EXCEPTION.match(body):
                yield index
            if not body.startswith(" "):
                return

    def _traceback_if_ordinary(self, index: int, rules: list[signs.Rule]) -> str:
        lines, rank = self._lines, self._lines.rank(index)
        earlier = range(max(index - 10 * MAX_TRACEBACK_LINES, 0), index + 1)
        own = [lines.body(other) for other in earlier if lines.rank(other) == rank]
        starts = [at for at, line in enumerate(own) if "most recent call last" in line]
        first = starts[-1] if starts else max(len(own) - _MESSAGE_LINES, 0)
        traceback = "\n".join(own[first:][-MAX_TRACEBACK_LINES:])
        was_caught = _CHAINED.search(lines.around(index, 0, 3)) or any(
            line.startswith(("Exception ignored", "Exception in thread", "--- Logging error"))
            for line in own[max(first - 1, 0) :]
        )
        if was_caught or _SECOND_HAND.search(own[-1]) or not _FRAME.search(traceback):
            return ""
        end = index + 1
        while end < min(index + _MESSAGE_LINES, len(lines)) and self._continues(end, rank):
            end += 1
        span = lines.offset_of(index), lines.offset_of(end)
        is_sign = any(next(signs.places(rule, lines, *span), None) for rule in rules)
        return "" if is_sign else traceback

    def _continues(self, index: int, rank: int | None) -> bool:
        """Whether this line can be more of the exception's message."""
        lines, body = self._lines, self._lines.body(index)
        return lines.rank(index) == rank and not NEW_MESSAGE.match(body)
