"""Tell whether a line was a job's last output, so that the job hung there."""

import re

from outboard.explain.lines import Lines

_MAX_LINES = 2000  # That may stand between the line and the job's end.
_MAX_PLACES = 6
_STOP = re.compile(
    r"CANCELLED AT|TIME LIMIT|job killed|wallclock|TERM_RUNLIMIT|State[=:] ?TIMEOUT|death signal"
    r"|closing signal|^Terminated$"
)
_PLACE = re.compile(
    r"(outboard: )?Ranks? \d.* (is at|are at|waits? for|waits? in|has|have|does|do) "
)
# What `watch` says of a quiet job, and what libraries and the scheduler print beside it.
_NOT_THE_JOBS = re.compile(
    r"$|\s|outboard: (?!.*printing again)|(Ranks?|Process) \d+[\d, -]*( on | \(rank|:$| (is|"
    r"are) at| (does|do) not answer)"
    r"|Ranks? .* waits? (for|in) |(Thread|Current thread) 0x|Stack \(most|srun: |slurmstepd|\[W\d* "
    r"|.*(NCCL INFO|NCCL version|MEMBER: \d)"
)


def what_follows(lines: Lines, index: int) -> str:
    """Return "stop" if the job was stopped next, "end" if the log ends, or else "output"."""
    is_cut = _is_cut(lines.body(index))
    for at in range(index + 1, min(index + _MAX_LINES, len(lines))):
        body = lines.body(at)
        if _STOP.search(body):
            return "stop"
        if not is_cut and not _NOT_THE_JOBS.match(body):
            return "output"
        is_cut = _is_cut(body)
    return "end" if lines.ends_log and len(lines) <= index + _MAX_LINES else "output"


def _is_cut(body: str) -> bool:
    """Whether this is a sentence of ours that was wrapped onto the next line."""
    return bool("printed nothing" in body or _PLACE.match(body)) and not body.endswith((".", ":"))


def places_after(lines: Lines, index: int) -> list[str]:
    """Return what the lines after a stall say of where the ranks stand."""
    following = lines.around(index + 1, 0, 20 * _MAX_PLACES).splitlines()
    return [body for body in following if _PLACE.match(body)][:_MAX_PLACES]
