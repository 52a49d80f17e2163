"""Find the causes' signs in squeezed text.

One pass of RE2 over a stretch tells which few signs may be in it, which keeps a long log quick.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import re2

from outboard.explain import silences
from outboard.explain.causes import CAUSES
from outboard.explain.causes.base import Cause, Sign, Weight
from outboard.explain.lines import Lines, squeeze

_MAX_TRIES = 200  # For one sign in one stretch.
_MAX_FOUND = 3
_MAX_SIGN_BYTES = 1000
_NEAR_BEFORE, _NEAR_AFTER = 14, 8
_AMID_BYTES = 8000
_SYMBOLS = {"(": b"(?:", "|": b"|", ")": b")", "#": b"[0-9]{1,30}", "…": b".{0,120}?"}
# A traceback shows the program's own text, which may quote an error without having met it.
_FRAME = re.compile(r'File ".*", line \d+(, in \S+)?$')
_SOURCE = re.compile(
    r"^[\s│|]*(❱|-+>)?\s*\d{1,4}\s+(│|\s{2,}|raise |if |assert )"
    r"|^\s*(raise \w|(el)?if .*:$|except\b|# |with .*:$|print\(|(warnings\.)?warn\()"
    r"|^\++ (.*\| )?(grep|echo) "
)
_EXCEPTION = re.compile(r" +[\w.]+(Error|Exception): ")
RAISED = re.compile(r"(?<!Conda)(?<!CommandNotFound)(Error|Exception): |what\(\):|Last error")
# What stands before words that are only spoken of: advice, or NCCL's probing of the machine.
_MENTIONS = re.compile(
    r"(?i:\b(if|avoids?|prevents?|in case of|(may|might|can) (cause|lead to|result in))\b)"
    r"[^.:]{0,50}$|NCCL INFO (?!.*(WARN|Error|error:|\]:))"
)
GOES_ON = re.compile(
    r"\b(retrying|will retry|trying again|(falling|falls|will fall) back|ignoring|skipping"
    r"|ignore import error"
    r"|continuing|accepting this|(reduc|halv|lower|decreas)ing (the )?batch|caught exception ')"
    r"|\b(to recover|recovering|skipped|on (a single GPU|the CPU) instead)\b",
    re.IGNORECASE,
)
_COUNTS_NONE = re.compile(r"(count|errors?|detected|killed)\W{0,3}[:=] ?0$", re.IGNORECASE)


@dataclass(frozen=True)
class Rule:
    cause: Cause
    sign: Sign

    @property
    def weight(self) -> Weight:
        return self.cause.weight if self.sign.weight is None else self.sign.weight


def _pattern(words: str) -> bytes:
    parts = re.split("([(|)#…])", words)
    return b"".join(_SYMBOLS.get(part) or squeeze(part.encode()) for part in parts)


@functools.cache
def compiled(words: str) -> re.Pattern[bytes]:
    """The longest spelling is tried first: `event` must not hide `events`."""
    spellings = sorted(map(_pattern, _spellings(words)), key=len, reverse=True)
    return re.compile(b"|".join(dict.fromkeys(spellings)))


def _spellings(words: str) -> list[str]:
    groups = [[[""]]]  # For each open bracket, the spellings of each of its choices so far.
    for part in re.split("([(|)])", words):
        if part == "(":
            groups.append([[""]])
        elif part == "|":
            groups[-1].append([""])
        else:
            ends = list(itertools.chain(*groups.pop())) if part == ")" else [part]
            groups[-1][-1] = [start + end for start in groups[-1][-1] for end in ends]
    return list(itertools.chain(*groups[0]))


def _anchors(words: str) -> bytes:
    """The longest gapless part of each spelling. Gaps would make RE2's table too large."""
    spellings = _spellings(words) if "…" in words else [words]
    parts = {max(map(_pattern, spelling.split("…")), key=len) for spelling in spellings}
    return b"|".join(sorted(parts)).replace(_SYMBOLS["#"], b"[0-9]+")


@functools.cache
def _sieve() -> tuple[list[Rule], re2.Set]:
    rules = [
        Rule(cause, Sign(sign) if isinstance(sign, str) else sign)
        for cause in CAUSES.values()
        for sign in cause.signs
    ]
    options = re2.Options()
    options.max_mem = 64 << 20
    sieve = re2.Set.SearchSet(options)
    for rule in rules:
        sieve.Add(_anchors(rule.sign.words))
    sieve.Compile()
    return rules, sieve


def candidates(squeezed: bytes) -> list[Rule]:
    rules, sieve = _sieve()
    return [rules[number] for number in sorted(sieve.Match(squeezed) or ())]


def places(rule: Rule, lines: Lines, start: int, end: int) -> Iterator[tuple[int, str]]:
    """Yield the first few lines between these squeezed offsets that show it: index and text."""
    pattern, found = compiled(rule.sign.words), 0
    if rule.sign.undone_by and pattern.search(lines.squeezed, start, end + _MAX_SIGN_BYTES):
        start = max(start, _offset_of_last(rule.sign.undone_by, lines))
    for _ in range(_MAX_TRIES):
        match = pattern.search(lines.squeezed, start, end + _MAX_SIGN_BYTES)
        if not match or match.start() >= end or found == _MAX_FOUND:
            return
        start = match.start() + 1
        index, (before, rest) = lines.index_at(match.start()), lines.split_at(match.start())
        text = (before + rest).decode(errors="replace").rstrip()
        if (
            _has_word_ends(rule, lines, match, before)
            and _is_a_failure(rule, before[-300:].decode(errors="replace"), text)
            and _is_meant(rule, lines, index, text)
            and _has_its_setting(rule.sign, lines, match.start())
            and _is_last_enough(rule.sign, lines, index)
        ):
            found += 1
            yield index, text


def _offset_of_last(pattern: str, lines: Lines) -> int:
    has = re.compile(pattern).search
    return lines.offset_of(next((at for at in range(len(lines))[::-1] if has(lines.body(at))), 0))


def _is_last_enough(sign: Sign, lines: Lines, index: int) -> bool:
    return not sign.last_before or silences.what_follows(lines, index) in sign.last_before


def _has_word_ends(rule: Rule, lines: Lines, match: re.Match[bytes], before: bytes) -> bool:
    if re.search(rb"(?<!\\)[A-Za-z]_?\Z|--\Z", before[-3:]):  # A log in JSON writes a break as \n.
        return False
    last = lines.split_at(match.end() - 1)[1]
    goes_on = last[1:2].isdigit() if last[:1].isdigit() else last[1:2].isalpha()
    return not goes_on or rule.sign.words.endswith("…")


def _is_a_failure(rule: Rule, before: str, text: str) -> bool:
    if _MENTIONS.search(before) or _COUNTS_NONE.search(text):
        return False
    is_final = rule.cause.fault in ("device", "scheduler") or "CUDA initialization" in text
    is_final = is_final or rule.sign.is_fallback
    return is_final or not GOES_ON.search(text) or bool(RAISED.search(text))


def _has_its_setting(sign: Sign, lines: Lines, at: int) -> bool:
    span = lines.squeezed, max(at - _AMID_BYTES, 0), at + _AMID_BYTES
    if sign.not_amid and compiled(sign.not_amid).search(*span):
        return False
    return bool(compiled(sign.amid).search(*span))


def is_source(lines: Lines, index: int, text: str) -> bool:
    is_code = _FRAME.search(lines.body(index - 1)) and text.startswith("  ")
    # pip indents a whole traceback, in which a frame may have no source.
    is_code = is_code and not _EXCEPTION.match(text)
    return bool(is_code or _SOURCE.search(text) or _FRAME.search(text))


def _is_meant(rule: Rule, lines: Lines, index: int, text: str) -> bool:
    sign = rule.sign
    if is_source(lines, index, text):
        return False
    if sign.unless and re.search(sign.unless, text, re.IGNORECASE):
        return False
    if sign.line and not re.search(sign.line, text):
        return False
    nearby = f"{lines.around(index, _NEAR_BEFORE, _NEAR_AFTER)}\n{text}" if sign.near else ""
    return bool(re.search(sign.near, nearby, re.IGNORECASE))
