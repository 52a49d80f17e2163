"""The form of a cause, of the signs by which a log shows it, and of advice for a case of it."""

import enum
from dataclasses import dataclass
from typing import Literal

# For a sign's `line`: it is an error's own message, and no warning or remark.
IN_AN_ERROR = r"(Error|Exception|ERROR|\berror|what\(\)) ?: "
# For a sign's words: how launchers and shells give the number that a process ended with.
EXITED = (
    "(exitcode|exit code|return code|returncode|exit status|non-zero status|with code|exited with "
    "error|no longer running:) "
)


class Weight(enum.IntEnum):
    """A sign of greater weight wins wherever it stands. Among equals, the first wins."""

    BYSTANDER = 0  # It only says that something else went wrong.
    SYMPTOM = 1
    CAUSE = 2


@dataclass(frozen=True)
class Sign:
    """Words of a log. Case, spacing, punctuation and line breaks do not matter.

    `(a|b)` is either, `#` is a number, and `…` is up to 120 letters and digits.
    """

    words: str
    weight: Weight | None = None  # None is its cause's.
    near: str = ""  # A regular expression that the lines around it must match, in any case.
    unless: str = ""  # A regular expression that the sign's line must not match.
    line: str = ""  # A case-sensitive regular expression that the sign's line must match.
    amid: str = ""  # Words, in the form of `words`, that must be within a few pages.
    not_amid: str = ""  # Words that must not be within a few pages.
    undone_by: str = ""  # A regular expression for a later line that rules it out.
    is_fallback: bool = False  # It counts though its line says that the job goes on, on the CPU.
    # If any is given, it counts only as the job's last output: before its stop, or the log's end.
    last_before: tuple[Literal["stop", "end"], ...] = ()


def cuda_error(numbers: str) -> Sign:
    """Extensions often give only CUDA's number for an error. These are as `a|b`."""
    return Sign(
        "(CUDA|cuda runtime|cuda execution|CUDA call)(| failed with| returned) error(| code)"
        f"(| is) ({numbers})",
        Weight.SYMPTOM,
        unless="warn",
    )


@dataclass(frozen=True)
class Advice:
    """Remedies for one cause, where the words around its sign tell more of the case."""

    cause: str
    case: str  # It heads them in the manual.
    amid: str  # In the form of a sign's words. The last `#` in it is `{number}` in a remedy.
    remedies: tuple[str, ...]
    not_amid: str = ""
    is_whole: bool = False  # The cause's own remedies do not fit, and nor does any later advice.
    summary: str = ""  # It stands for the cause's.


@dataclass(frozen=True)
class Cause:
    id: str  # Public: it is never renamed or reused.
    summary: str
    fault: Literal["code", "device", "environment", "network", "scheduler", "unknown"]
    # Whether the same command can succeed on another GPU, or only on another machine.
    retry: Literal["yes", "no", "node"]
    remedies: tuple[str, ...]
    signs: tuple[Sign | str, ...] = ()
    weight: Weight = Weight.CAUSE
    explains: tuple[str, ...] = ()  # Causes that it wins over, even when they come first.
    can_follow: bool = False  # A bug that killed one process can bring it about.
    # A job can print it and go on. Unless it was raised, later progress then rules it out.
    is_survivable: bool = False
    is_aftermath: bool = False  # The other ranks suffer this when one rank dies.
    is_of_one_gpu: bool = False  # `watch --retry` may move the job to another GPU.
    is_reported_late: bool = False  # CUDA raises it at a later call than the one that failed.
    last_words: str = (
        ""  # A regular expression for a line that shows it only if the log ends there.
    )
    only_without_figures: tuple[str, ...] = ()  # Remedies that a message's memory figures rule out.
