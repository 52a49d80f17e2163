"""Read a job script's directives and commands, without running it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from outboard.errors import BadSetting
from outboard.schedulers import pbs, slurm
from outboard.schedulers.request import Request

MAX_SCRIPT_BYTES = 1 << 20
MAX_COMMAND_CHARS = 8000  # No more of one command is looked at.
_DIRECTIVE = re.compile(r"#(PBS|SBATCH)\s+(.*)")
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?:^|\s)#.*""")
_SLURM_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "t": "time",
    "A": "account",
    "p": "partition",
    "G": "gpus",
    "o": "output",
    "e": "error",
    "D": "chdir",
}


@dataclass
class Script:
    data: bytes
    scheduler: str | None = None
    options: dict[str, tuple[int, str]] = field(default_factory=dict)  # Each one's line and value.
    directives: list[tuple[int, str]] = field(default_factory=list)
    late: list[int] = field(default_factory=list)  # Lines of directives that are ignored.
    commands: list[tuple[int, str]] = field(default_factory=list)

    def text(self, *names: str) -> str | None:
        return next((self.options[name][1] for name in names if name in self.options), None)

    def number(self, *names: str) -> int | None:
        found = re.fullmatch(r"(?:[\w.-]+:)*(\d{1,7})", self.text(*names) or "")
        return int(found[1]) if found else None

    def first(self, pattern: str) -> int | None:
        """Return the line of the first command that has this, and is no mere message."""
        message = re.compile(r"(echo|printf|which) [^;&|]*$")
        lines = (
            n for n, text in self.commands if re.search(pattern, text) and not message.match(text)
        )
        return next(lines, None)

    @property
    def request(self) -> Request:
        nodes = self.number("nodes", "select")
        gpus = self.number("gpus-per-node", "ngpus", "gres-gpu")
        if self.scheduler == "pbs" and "pack" in (self.text("place") or ""):  # All on one node.
            nodes, gpus = 1, gpus and gpus * (nodes or 1)
        if gpus is None and (total := self.number("gpus")):
            gpus = total if self.scheduler == "pbs" else total // (nodes or 1)
        if gpus is None and (each := self.number("gpus-per-task")):
            gpus = each * (
                self.number("ntasks-per-node")
                or (self.number("ntasks") or nodes or 1) // (nodes or 1)
            )
        return Request(
            nodes, gpus, self._seconds(), self.text("account", "A"), self.text("partition", "q")
        )

    def _seconds(self) -> int | None:
        read = pbs.seconds_of if self.scheduler == "pbs" else slurm.seconds_of
        return read(self.text("time", "walltime") or "")


def read_script(path: Path) -> Script:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise BadSetting(
            f"Cannot read {path}: {error.strerror}.", "Name the job's script."
        ) from None
    if len(data) > MAX_SCRIPT_BYTES:
        raise BadSetting(f"{path} is over {MAX_SCRIPT_BYTES >> 20} MB.", "Name the job's script.")
    text, _ = webencodings.decode(data, "utf-8")
    script, is_continued, text_end = Script(data), False, ""
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = line[:MAX_COMMAND_CHARS]
        if text_end:  # A here-document may hold another script, or a program.
            text_end = "" if line.strip() == text_end else text_end
        elif directive := _DIRECTIVE.match(line.lstrip()):
            scheduler = "pbs" if directive[1] == "PBS" else "slurm"
            script.scheduler = script.scheduler or scheduler
            if scheduler != script.scheduler:
                continue
            script.directives.append((number, line))
            if script.commands or (line[0] != "#" and scheduler == "slurm"):
                script.late.append(number)
            else:
                found = _options(*directive.groups())
                script.options |= {name: (number, value) for name, value in found}
        elif command := _COMMENT.sub(r"\1", line).strip(" \t"):
            if is_continued:
                number, start = script.commands.pop()
                command = f"{start} {command}"[-MAX_COMMAND_CHARS:]
            if here := re.search(r"(?<![<(])<<-? *[\"'\\]?([A-Za-z_]\w*)", command):
                text_end = here[1]
            is_continued = command.endswith("\\") or _has_open_quote(command)
            script.commands.append((number, command.removesuffix("\\")))
    script.commands = _with_numbers(script.commands)
    return script


def _has_open_quote(command: str) -> bool:
    closed = r"""\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|[^\\"']++"""
    return len(command) < MAX_COMMAND_CHARS and not re.fullmatch(f"(?:{closed})*+", command)


def _options(kind: str, text: str) -> list[tuple[str, str]]:
    text = re.sub(r"\s#.*|[\"']", "", text)
    if kind == "PBS":
        found = re.findall(r"(?<!\S)-([Aqoe])\s*(\S+)", text)
        for resources in re.findall(r"(?<!\S)-l\s*(\S+)", text):
            found += re.findall(
                r"(\w+)=((?<=walltime=)[\d:]+|(?<=place=)[\w:]+|[^:,+]+)", resources
            )
            if "+" in resources or re.search(r"select=\D", resources):  # Chunks of several shapes.
                found = [pair for pair in found if pair[0] not in ("select", "ngpus", "mpiprocs")]
        return found
    found = re.findall(r"(?<!\S)--([\w-]+)(?:=|\s+(?!-))(\S+)", text)
    found += [
        (_SLURM_SHORT[letter], value)
        for letter, value in re.findall(r"(?<!\S)-([NntApGoeD])\s*(\S+)", text)
    ]
    gres = (re.search(r"(?:^|,)gpu(:[^,]+)?", value) for name, value in found if name == "gres")
    return found + [("gres-gpu", (gpu[1] or ":1")[1:]) for gpu in gres if gpu]


def _with_numbers(commands: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Fill in the variables that were set to plain numbers."""
    known: dict[str, str] = {}
    filled = []
    for number, command in commands:
        command = re.sub(r'"?\$\{?(\w+)\}?"?', lambda use: known.get(use[1], use[0]), command)
        if setting := re.fullmatch(r"(?:export )?(\w+)=(.*)", command):
            known.pop(setting[1], None)
            if setting[2].strip("\"'").isdigit():
                known[setting[1]] = setting[2].strip("\"'")
        filled.append((number, command))
    return filled
