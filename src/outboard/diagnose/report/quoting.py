"""Choose what a report quotes of a command, its variables and its output.

Only what is known to be needed is taken, because no list of secrets is ever complete. Choosing
twice gives the same as choosing once.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping

from outboard.diagnose.report.masking import HIDDEN, has_secret_name

MAX_LINES, MAX_LINE_CHARS = 40, 1000
_FAMILIES = re.compile(r"(CUDA|NCCL|GLOO|RGPU|PYTORCH|TORCH)_")
_WITH_NEEDED_VALUES = re.compile(
    r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME|PATH|VERSION|MODULE_LOADING)|PYTORCH_(CUDA_)?ALLOC_CONF"
    r"|TORCH_(CUDA_ARCH_LIST|DISTRIBUTED_DEBUG|LOGS)|(NCCL|GLOO)_SOCKET_(IFNAME|FAMILY)"
    r"|NCCL_(DEBUG|DEBUG_SUBSYS|ALGO|PROTO|NET|IB_HCA|P2P_LEVEL|NET_GDR_LEVEL|VERSION)"
)
_SETTING = re.compile(r"(?i)-?\d{1,4}(\.\d{1,6})?(e-?\d\d?)?|true|false|cpu|(cuda|rgpu)(:\d+)?")
_OPTION = re.compile(r"-[A-Za-z]|--[a-z][a-z0-9_.-]{0,40}|--?")
_PROGRAMS = re.compile(r"python[\d.]*|torchrun|mpirun|mpiexec|srun|accelerate|outboard|launch|run")

_FRAME = re.compile(
    r'File ".*", line \d+|\.py:\d+ in \S|Traceback \(most recent call last\)'
    r"|During handling of the above|above exception was the direct cause"
)
_MARKED_SOURCE = re.compile(r"❱ +\d+ |^-+> \d+ ")
_RANK = re.compile(r"\[\w{0,12}\d+\]: ?|\d+: |\([^()]{1,60}pid=\d+[^()]{0,40}\) ")
_FAILURE = re.compile(
    r"\w(Error|Exception|Warning|Interrupt)\b|\b(?i:error|exception|fail(ed|ure|s)?|fatal|denied"
    r"|abort(ed|ing)?|refused|not found|no such|missing|cannot|can't|could not|couldn't|unable"
    r"|invalid|killed|terminated?|segmentation|assertion|timed out|out of memory|warn(ing)?"
    r"""|exitcode)\b(?!["'=])"""
)
_LITERAL = re.compile(r"""(\[?)("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?)(\]?)|  #.*""")
_CHILDS_COMMAND = re.compile(r"(Command '\[?'?[\w./-]*).*?(' (returned|timed out|died)|…?$)")


def of_variables(variables: Mapping[str, str]) -> list[str]:
    return [
        f"{name}={value if _WITH_NEEDED_VALUES.fullmatch(name) else _of_value(name, value)}"
        for name, value in sorted(variables.items())
        if _FAMILIES.match(name)
    ]


def _of_value(name: str, value: str) -> str:
    return value if _SETTING.fullmatch(value) and not has_secret_name(name) else HIDDEN


def of_command(line: str) -> str:
    """Keep the program, its script, the names of its options, and small numbers."""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words = shlex.split(line)
    kept = []
    for at, word in enumerate(words):
        before, (name, equals, value) = words[at - 1] if at else "", word.partition("=")
        is_code = at == 0 or before == "-m" or word.endswith((".py", ".sh"))
        if _OPTION.fullmatch(word) or _PROGRAMS.fullmatch(word):
            kept.append(word)
        elif equals and re.fullmatch(r"[\w.+-]{1,40}", name) and value.strip("="):
            kept.append(f"{name}={_of_value(name, value)}")
        elif is_code and re.fullmatch(r"[\w./~-]+", word) and not has_secret_name(before):
            kept.append(word)
        else:
            kept.append(_of_value(before, word))
    return " ".join(kept)


def of_output(text: str) -> str:
    """Keep tracebacks, and lines that tell of a failure. `…` stands for the rest."""
    kept: list[str] = []
    for line in _needed(text.rstrip().split("\n")):
        if line is not None:
            kept.append(of_line(line))
        elif kept and kept[-1] != "…":
            kept.append("…")
    return "\n".join(kept[-MAX_LINES:])


def of_line(line: str) -> str:
    if len(line) > MAX_LINE_CHARS or line.endswith("…"):  # A cut may leave the start of a secret.
        line = line[:MAX_LINE_CHARS].rpartition(" ")[0] + " …"
    return _CHILDS_COMMAND.sub(rf"\1 {HIDDEN}\2", line)


def _needed(lines: list[str]) -> Iterator[str | None]:
    last, has_traceback = "", False  # The kind of the line before.
    for number, line in enumerate(lines, 1):
        found = _RANK.match(line)
        text = line[found.end() :] if found else line
        is_indented = text[:1] in (" ", "\t", "│")
        if not text.strip(" \t│^~"):
            continue
        if _FRAME.search(text):
            last, has_traceback = "frame", True
            yield line
        elif _MARKED_SOURCE.search(text) or (last == "frame" and text.startswith("    ")):
            last = "source"
            yield _LITERAL.sub(_without_literal, line)
        elif last in ("frame", "source") and is_indented:  # More source, or local variables.
            last = "source"
        elif last in ("frame", "source") or _FAILURE.search(text):
            last = "failure"
            yield line
        elif last == "failure" and text.startswith("\t"):  # As PyTorch lists what is wrong.
            yield line
        else:
            # `sys.exit("...")` and a shell script's `echo` leave only a sentence.
            is_sentence = re.match(r"[\w'-]+ [^:=]+ ", text) and number == len(lines)
            last = ""
            yield line if is_sentence and not has_traceback else None


def _without_literal(found: re.Match[str]) -> str:
    """Source keeps only those strings that name an item or a device."""
    if not found[2]:
        return ""
    follows_a_name = re.search(r"[\w\])]$", found.string[: found.start()])
    is_item = found[1] and found[3] and follows_a_name and found[2][1:-1].isidentifier()
    return found[0] if is_item or _SETTING.fullmatch(found[2][1:-1]) else f'{found[1]}"…"{found[3]}'
