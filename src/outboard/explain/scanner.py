"""Gather evidence from text that comes in pieces, in bounded memory and linear time."""

import functools
import re
from collections.abc import Callable

import re2

from outboard.explain import last_errors, signs, unrecognised
from outboard.explain.causes import CAUSES, packages
from outboard.explain.causes.base import Weight
from outboard.explain.evidence import TRACEBACK, Evidence, Stretch, has_too_many_workers
from outboard.explain.lines import MAX_LINE_BYTES, Lines, squeeze_lines, without_escapes

STRETCH_BYTES = 256 << 10
# Stretches overlap by twice this, so that each line is once seen with all that is around it.
CONTEXT_BYTES = 12 << 10
END_BYTES = 128 << 10  # The errors in this much of a log's end are tried for their kinds.
_RANK_IN_PATH = re.compile(r"rank[-_.]?(\d{1,6})|attempt_\d+/(\d{1,6})/", re.IGNORECASE)
_FINISHED = (
    rb"(?i:(training|job|run) (has |is )?(completed?|finished|done)\b|(finished|done) training)"
    rb"|train_runtime|Trainer.fit` stopped|Avg bus bandwidth|exits successfully"
)
_SERVING = (
    rb"Application startup complete|Running on (local|public) URL|To see the GUI go to"
    rb"|server is listening on"
)
_PROGRESS = _FINISHED + b"|" + _SERVING + rb"|(?i:loss)\W{1,4}\d+\.\d|\d+ms/step"
_SMALLER_BATCH = (
    rb"(Decreasing|Reducing|Halving) (the )?batch.size (to|from)|AutoBatch:.{0,9} Using"
    rb"|[Tt]rying batch.size|Chosen batch.size"
    rb"|attempting to recover from OOM|[Rr]etrying with (a smaller|batch|tiled)"
)


@functools.cache
def _compiled(pattern: bytes) -> re2._Regexp:
    options = re2.Options()
    options.encoding, options.never_capture = re2.Options.Encoding.LATIN1, True
    return re2.compile(pattern, options)


def _up_to_last(pattern: bytes) -> re2._Regexp:
    return _compiled(rb"(?s:.*)(?:%b)" % pattern)


def _blanked(found: re.Match[bytes]) -> bytes:
    return b" " * len(found[0])


def _is_out_of_memory(found: Evidence) -> bool:
    return bool(found.figures or (found.cause and found.cause.id == "cuda-oom"))


def _is_of_a_plugin(found: Evidence) -> bool:
    """A server prints the traceback of a part that does not load, and starts without it."""
    return found.cause is None or found.cause in packages.CAUSES


def _is_undone_by(words: str, found: Evidence) -> bool:
    return found.undone_by == words


class Findings:
    """The first and the last few pieces of evidence of each kind."""

    KEPT = 8

    def __init__(self) -> None:
        self._kinds: dict[tuple[str | None, Weight], list[Evidence]] = {}
        self.ranks = 1  # At least this many ran.
        self.files: dict[str, int] = {}  # Each one's place in the order of reading.
        # The first line that reports any error and that no progress followed. It is shown only
        # when there is no evidence.
        self.first_error: Evidence | None = None
        self.by_kind: list[Evidence] = []  # Errors that end a log, and show no sign but their kind.

    def add(self, found: Evidence) -> None:
        kept = self._kinds.setdefault((found.cause.id if found.cause else None, found.weight), [])
        kept.append(found)
        self.ranks = max(self.ranks, (found.rank or 0) + 1)
        if len(kept) > 2 * self.KEPT:
            earliest = min(kept, key=lambda each: each.moment or (99,))
            del kept[self.KEPT + (kept[self.KEPT] is earliest)]

    def forget(self, is_void: Callable[[Evidence], bool]) -> None:
        for kept in self._kinds.values():
            kept[:] = [each for each in kept if not is_void(each)]

    def all(self) -> list[Evidence]:
        found = (each for kept in self._kinds.values() for each in kept)
        return sorted(found, key=lambda each: (self.files[each.file], each.line))


class Scanner:
    """For one file or stream."""

    def __init__(self, findings: Findings, file: str) -> None:
        self._findings, self._file = findings, file
        findings.files.setdefault(file, len(findings.files))
        ranks = _RANK_IN_PATH.findall(file)
        self._rank = int("".join(ranks[-1])) if ranks else None
        self._unread = bytearray()
        self._last_read = b""
        self._first_number, self._is_at_start = 1, True

    def feed(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) >= STRETCH_BYTES:
            text = without_escapes(bytes(self._unread))
            done = len(text) - 2 * CONTEXT_BYTES
            if done > 0:
                self._scan(text, is_last=False)
                self._forget_what_it_survived(text)
                self._note_first_error(text)
                self._first_number += text.count(b"\n", 0, done)
                self._is_at_start = False
                self._last_read = (self._last_read + text[:done])[-END_BYTES:]
            self._unread = bytearray(text[max(done, 0) :])

    def finish(self) -> None:
        text = without_escapes(bytes(self._unread))
        self._scan(text, is_last=True)
        self._forget_what_it_survived(text)
        self._note_first_error(text)
        if _up_to_last(_FINISHED).match(text):  # Ranks that leave one by one warn of each other.
            self._findings.forget(lambda each: each.is_warning and each.weight == Weight.BYSTANDER)
        self._read_the_end(Lines(text, self._first_number))
        self._read_the_last_errors(text)

    def _read_the_last_errors(self, text: bytes) -> None:
        findings = self._findings
        if len(findings.by_kind) > Findings.KEPT:
            return
        end = (self._last_read + text)[-END_BYTES:]
        progress = _up_to_last(_PROGRESS).match(re.sub(rb"wandb: .*", _blanked, end))
        start = progress.end() if progress else 0
        if not _compiled(rb"(?i)error|exception|fatal|what\(|\[E").search(end, start):
            return
        lines = Lines(end, self._first_number + text.count(b"\n") - end.count(b"\n"))
        first = max(len(end[:start].splitlines()) - 1, 0)
        stretch = Stretch(lines, 0, len(lines.squeezed), self._file, self._rank)
        findings.by_kind += list(last_errors.of_known_kinds(lines, first, stretch))[::-1]

    def _forget_what_it_survived(self, text: bytes) -> None:
        """Progress rules out nothing that was raised: buffered output can follow a traceback."""
        self._forget_before(_PROGRESS, text, lambda each: each.is_tentative)
        self._forget_before(_FINISHED, text, lambda each: "NCCL WARN" in each.text)
        self._forget_before(_SERVING, text, _is_of_a_plugin)
        self._forget_before(_SMALLER_BATCH, text, _is_out_of_memory)
        for words in {each.undone_by for each in self._findings.all()} - {""}:
            self._forget_before(words.encode(), text, functools.partial(_is_undone_by, words))

    def _note_first_error(self, text: bytes) -> None:
        known, errors = self._findings.first_error, _compiled(unrecognised.ERROR_LINE)
        if known.file != self._file if known else not errors.search(text):
            return
        progress = _up_to_last(_PROGRESS).match(text)
        start = progress.end() if progress else 0
        if known and known.line >= self._first_number + text.count(b"\n", 0, start):
            return
        self._findings.first_error = None
        if found := errors.search(text, start):
            at = found.end()
            first = max(text.rfind(b"\n", 0, at), text.rfind(b"\r", 0, at), at - MAX_LINE_BYTES) + 1
            line = Lines(text[first : at + MAX_LINE_BYTES], 0)
            number, rank = self._first_number + text.count(b"\n", 0, at), line.rank(0)
            place = self._file, number, line.body(0), self._rank if rank is None else rank, None
            self._findings.first_error = Evidence(None, Weight.BYSTANDER, *place)

    def _forget_before(self, words: bytes, text: bytes, which: Callable[[Evidence], bool]) -> None:
        if not any(map(which, self._findings.all())):
            return
        text = re.sub(rb"wandb: .*", b"", text)  # wandb prints a summary for failed runs too.
        if last := _up_to_last(words).match(text):
            line = self._first_number + text.count(b"\n", 0, last.end())
            self._findings.forget(
                lambda each: each.file == self._file and each.line < line and which(each)
            )

    def _scan(self, text: bytes, is_last: bool) -> None:
        squeezed = squeeze_lines(text)
        # Of a run of such lines, as of NaN losses, only the first is wanted.
        begun = {each.undone_by for each in self._findings.all() if each.file == self._file} - {""}
        going_on = {words for words in begun if not _compiled(words.encode()).search(text)}
        rules = [rule for rule in signs.candidates(squeezed) if rule.sign.undone_by not in going_on]
        if not rules and TRACEBACK not in squeezed:
            return
        lines, margin = Lines(text, self._first_number, is_last), CONTEXT_BYTES - 512
        start = 0 if self._is_at_start else len(Lines(text[:margin], 0).squeezed)
        end = len(lines.squeezed) - (0 if is_last else len(Lines(text[-margin:], 0).squeezed))
        for found in Stretch(lines, start, end, self._file, self._rank).evidence(rules):
            self._findings.add(found)

    def _read_the_end(self, lines: Lines) -> None:
        """A job that hangs while its ranks meet, for one, shows it only by where its log stops."""
        last = next(
            (at for at in range(len(lines))[::-1] if re.search(r"\w", lines.body(at))), None
        )
        if last is None or b"alldistributedprocessesregistered" in lines.squeezed:
            return
        for name, row in CAUSES.items():
            if row.last_words and re.search(row.last_words, text := lines.body(last)):
                place = self._file, lines.number(last), text, lines.rank(last), None
                cause = CAUSES["world-size-mismatch" if has_too_many_workers(text) else name]
                self._findings.add(Evidence(cause, Weight.BYSTANDER, *place))
