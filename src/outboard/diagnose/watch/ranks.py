"""Ask the ranks on every node where they are, and say which of them the others wait for.

`startup/outboard_rank.py` is the other half.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from outboard.diagnose.watch import stacks
from outboard.units import spans

MAX_ANSWER_BYTES = 1 << 20
MAX_RANKS = 1 << 20
MAX_PAUSE_SECONDS = 5.0
_ANSWER_SECONDS = 5
_IN_COLLECTIVE = re.compile(
    r'distributed_c10d\.py", line \d+ in (?!_|wrapper)(\w+)'
    r'|distributed/rendezvous\.py", line \d+ in (_create_c10d_store)'
)


class Answer(msgspec.Struct, frozen=True):
    rank: int
    host: str
    pid: int
    question: str = ""
    stack: str = ""
    collective: str | None = None  # The oldest that it has begun and not finished.
    progress: str = ""  # It changes with each collective.
    has_ended: bool = False
    is_child: bool = False  # Of a Python with the same rank: its worker, or what a wrapper runs.
    size: int = 0  # Of its process group, if it has one.

    @property
    def waits_in(self) -> str | None:
        """The stack has the program's own name for it, such as barrier, while that blocks."""
        called = _IN_COLLECTIVE.findall("\n".join(stacks.frames_in(self.stack)))
        return (called[-1][0] or "init_process_group") if called else self.collective


def pause_seconds(quiet_seconds: float) -> float:
    """Between a rank's looks at the folder. A large job must not load its file system."""
    return min(max(quiet_seconds / 8, 0.1), MAX_PAUSE_SECONDS)


def ask(folder: Path, quiet_seconds: float) -> list[Answer]:
    """Return one answer for each rank. One that was too late has no stack."""
    question = secrets.token_hex(8)
    deadline = time.monotonic() + MAX_PAUSE_SECONDS + _ANSWER_SECONDS
    (folder / "question").write_text(question)
    while True:
        answers = _answers_in(folder)
        is_whole = all(each.has_ended or each.question == question for each in answers)
        if is_whole or time.monotonic() > deadline:
            break
        time.sleep(pause_seconds(quiet_seconds) / 2)
    fresh = (
        each if each.question == question or each.has_ended else Answer(each.rank, each.host, 0)
        for each in answers
    )
    by_rank = {e.rank: e for e in sorted(fresh, key=_likelihood) if not stacks.is_launcher(e.stack)}
    if all(each.has_ended for each in by_rank.values()):
        return []
    size = min(max(each.size for each in by_rank.values()), MAX_RANKS)
    return [by_rank.get(n) or Answer(n, "", 0) for n in sorted({*by_rank, *range(size)})]


def _likelihood(answer: Answer) -> tuple[bool, ...]:
    """That this is the rank itself, of all the Pythons with its number."""
    is_in_group = bool(answer.size or answer.waits_in)
    return is_in_group, not answer.has_ended, bool(answer.stack), not answer.is_child


def _answers_in(folder: Path) -> list[Answer]:
    found = []
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError, msgspec.MsgspecError), path.open("rb") as file:
            found.append(msgspec.json.decode(file.read(MAX_ANSWER_BYTES), type=Answer))
    return found


def describe(answers: Sequence[Answer]) -> list[str]:
    waiting: dict[str, list[Answer]] = {}
    for each in answers:
        if each.waits_in:
            waiting.setdefault(each.waits_in, []).append(each)
    others = [each for each in answers if not each.waits_in]
    lines = []
    if waiting:
        places: dict[str, list[Answer]] = {}
        for each in others:
            places.setdefault(_place_of(each), []).append(each)
        for place, some in list(places.items())[: stacks.MAX_PROCESSES]:
            verb = {"is": "are", "has": "have", "does": "do"}[place.split()[0]]
            said = place if len(some) == 1 else f"{verb} {place.partition(' ')[2]}"
            lines.append(f"{_named(some)}{_on_hosts(some)} {said}.")
    for collective, some in waiting.items():
        whom = "" if not others else " for it" if len(others) == 1 else " for them"
        lines.append(f"{_named(some)} wait{'s' * (len(some) == 1)}{whom} in {collective}.")
    if waiting and not others:
        lines.append(
            "  Every rank must make the same collectives, in the same order."
            if len(waiting) > 1
            else "  If their calls agree, `outboard doctor --distributed` tests the network."
        )
    by_stack: dict[str, list[Answer]] = {}
    for each in (*others, *(each for some in waiting.values() for each in some)):
        if each.stack:
            by_stack.setdefault(stacks.shortened(each.stack), []).append(each)
    shown = [f"{_named(some)}{_on_hosts(some)}:\n{at}" for at, some in by_stack.items()]
    return lines + shown[: stacks.MAX_PROCESSES]


def _named(answers: Sequence[Answer]) -> str:
    return f"Rank{'s' * (len(answers) > 1)} {spans([each.rank for each in answers])}"


def _on_hosts(answers: Sequence[Answer]) -> str:
    hosts = list(dict.fromkeys(each.host for each in answers if each.host))
    more = f" and {len(hosts) - 4} more" * (len(hosts) > 4)
    return f" on {', '.join(hosts[:4])}{more}" if hosts else ""


def _place_of(answer: Answer) -> str:
    if answer.has_ended:
        return "has ended"
    places = re.findall(r'File "(.*)", line (\d+)', "\n".join(stacks.frames_in(answer.stack)))
    own = [place for place in places if not re.search(r"/lib(64)?/python|^<frozen", place[0])]
    return f"is at {':'.join((own or places)[0])}" if places else "does not answer"
