"""Choose the first real failure from all that a log shows."""

import functools
import re

from outboard.explain.causes.base import Weight
from outboard.explain.evidence import Evidence

NEAR_LINES = 150  # A process that printed more after an exception had caught it.
_GARBAGE_LINES = 40
_ABOUT_GPUS = re.compile(
    r"cuda|gpu|\bdevices?\b|nccl|\bhalf\b|\bcpu\b|driver|\b(bf|fp)16|^AssertionError$",
    re.IGNORECASE,
)
# What a program dies of when its environment was not set up, or an extension not built.
_ABOUT_IMPORTS = re.compile(r"ModuleNotFound|ImportError|SyntaxError|OSError|extension|[Cc]ommand")


def first_failure(found: list[Evidence]) -> Evidence | None:
    """Take evidence in the order of reading. The result has no cause if it is an ordinary bug."""
    bugs = [each for each in found if not each.cause]
    signs = [each for each in found if each.cause]
    bugs = [bug for bug in bugs if not any(_follows_timeout(bug, sign) for sign in signs)]
    signs = [each for each in signs if not any(_explains(other, each) for other in signs)]
    signs = [each for each in signs if not any(_outlived(each, other) for other in signs)]
    if not signs:
        return _earliest(bugs[-1:] if _is_one_process(bugs) else bugs, found) if bugs else None
    heaviest = max(each.weight for each in signs)
    best = _earliest([each for each in signs if each.weight == heaviest], found)
    culprits = [bug for bug in bugs if _overrules(bug, best, _is_before(bug, best, found))]
    return _earliest(culprits, found) if culprits else best


def with_kinds(found: Evidence | None, by_kind: list[Evidence]) -> Evidence | None:
    """An error's kind names a failure that no sign does, and beats a bystander's sign after it."""
    if found is None:
        return next(iter(by_kind), None)
    here = [each for each in by_kind if each.file == found.file]
    if found.cause is None:
        return next((each for each in here if each.line == found.line), found)
    if found.weight > Weight.BYSTANDER:
        return found
    if found.cause.is_aftermath:
        return next((each for each in by_kind if each.text != found.text), found)
    return next((each for each in here if each.line < found.line), found)


def _is_one_process(found: list[Evidence]) -> bool:
    return len({(each.file, each.rank) for each in found}) == 1


def _explains(one: Evidence, other: Evidence) -> bool:
    assert one.cause and other.cause
    return other.cause.id in one.cause.explains and one.weight >= other.weight


def _follows_timeout(bug: Evidence, sign: Evidence) -> bool:
    """A collective that timed out leaves garbage in its tensors, on which its rank then trips."""
    assert sign.cause
    if sign.cause.id != "collective-timeout" or bug.file != sign.file or bug.line < sign.line:
        return False
    return bug.line - sign.line <= _GARBAGE_LINES if bug.rank is None else bug.rank == sign.rank


def _outlived(one: Evidence, other: Evidence) -> bool:
    """A job that came far enough to fail in its own code was not stopped by a note on its setup."""
    assert other.cause
    is_later = one.file == other.file and one.line < other.line
    is_own_failure = other.cause.fault == "code" and other.weight == Weight.CAUSE
    return _is_note_on_setup(one) and is_later and is_own_failure and not other.is_tentative


def _is_note_on_setup(sign: Evidence) -> bool:
    assert sign.cause
    return sign.is_tentative and sign.cause.fault != "code" and not sign.figures


def _is_before(one: Evidence, other: Evidence, found: list[Evidence]) -> bool:
    is_one_stream = one.rank is not None and _is_one_process([one, other])
    if one.moment and other.moment and one.moment != other.moment and not is_one_stream:
        return one.moment < other.moment
    return found.index(one) < found.index(other)


def _earliest(some: list[Evidence], found: list[Evidence]) -> Evidence:
    return functools.reduce(lambda a, b: b if _is_before(b, a, found) else a, some)


def _overrules(bug: Evidence, sign: Evidence, is_first: bool) -> bool:
    assert sign.cause
    is_near = bug.file == sign.file and abs(bug.line - sign.line) <= NEAR_LINES
    is_same_rank = bug.rank is not None and bug.rank == sign.rank
    is_elsewhere = not is_same_rank and not _is_one_process([bug, sign])
    if sign.is_warning and not is_first:  # The program went on, and died of something else.
        return not _ABOUT_GPUS.search(bug.text)
    if _is_note_on_setup(sign) and not is_first:
        return not (_ABOUT_GPUS.search(bug.text) or _ABOUT_IMPORTS.search(bug.text))
    if sign.cause.is_aftermath and not is_same_rank:
        # Order says little here: a dying rank's peers often print before it does.
        return is_near or is_elsewhere
    if sign.weight < Weight.CAUSE or sign.cause.can_follow:
        return is_first and (is_near or bug.rank is not None)
    return is_first and None not in (bug.rank, sign.rank) and not is_same_rank
