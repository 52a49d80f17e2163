"""Explain a job that has ended, from its log and the scheduler's record."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from outboard.explain import explanations, logs
from outboard.explain.explanations import Explanation
from outboard.explain.scanner import Findings, Scanner
from outboard.schedulers import pbs, slurm

MAX_LOGS = 8
_VERDICTS = {
    "timeout": "walltime-exceeded",
    "deadline": "walltime-exceeded",
    "out_of_memory": "host-oom-kill",
    "node_fail": "node-failure",
    "boot_fail": "node-failure",
    "preempted": "job-preempted",
}
# PBS's own exit codes.
_PBS_VERDICTS = {-29: "timeout", -27: "out_of_memory", -26: "out_of_memory", -20: "node_fail"}
_NEW_RUN = re.compile(
    rb"outboard: This is run \d+ of the job"
    rb"|\*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT \S+ DUE TO (JOB REQUEUE|PREEMPTION|NODE)"
)


@dataclass(frozen=True)
class Ending:
    state: str
    verdict: str  # As Slurm's states are named.
    exit_code: int | None  # As a shell gives it.
    facts: str
    logs: list[Path]
    restarts: int | None = None


def in_slurm(job: str, fields: dict[str, str]) -> Ending | None:
    record = slurm.record_of(job)
    if fields and ("ArrayJobId" not in fields or "_" in job or not record):  # This is the newer.
        names = {"State": "JobState", "Elapsed": "RunTime", "Timelimit": "TimeLimit"}
        record = {**fields, **{ours: fields.get(theirs, "") for ours, theirs in names.items()}}
    if not record:
        return None
    state = record["State"].partition(" ")[0].lower()
    code = None
    if found := re.fullmatch(r"(\d{1,3}):(\d{1,3})", record.get("ExitCode", "")):
        code = int(found[1]) or (int(found[2]) and 128 + int(found[2]))
    nodes = record.get("NodeList", "")
    facts = f"It ran for {record['Elapsed']}"
    facts += f" of {record['Timelimit']}" * bool(slurm.seconds_of(record["Timelimit"]))
    facts += f", on {nodes}." if re.fullmatch(r"\w\S*", nodes) else "."
    named = [Path(record[name]) for name in ("StdOut", "StdErr") if record.get(name)]
    if not named or "%" in str(named):  # The database has no log's name before Slurm 24.05.
        named = _logs_named_after(job, record.get("WorkDir") or ".")
    restarts = int(fields["Restarts"]) if fields.get("Restarts", "").isdecimal() else None
    return Ending(state, state, code, facts, list(dict.fromkeys(named)), restarts)


def in_pbs(job: str, fields: dict[str, str]) -> Ending:
    status = fields.get("Exit_status", fields.get("exit_status", ""))
    code = int(status) if re.fullmatch(r"-?\d{1,4}", status) else None
    used, limit = (fields.get(f"{of}.walltime", "") for of in ("resources_used", "Resource_List"))
    verdict = _PBS_VERDICTS.get(code or 0, "completed" if code == 0 else "failed")
    if code != 0 and (pbs.seconds_of(used) or 0) >= (pbs.seconds_of(limit) or float("inf")):
        verdict = "timeout"
    elif code is None or "terminated" in fields.get("comment", ""):
        verdict = "cancelled"
    paths = (fields.get(name, "").partition(":")[2] for name in ("Output_Path", "Error_Path"))
    named = [
        found
        for path in filter(None, paths)
        for found in (_logs_named_after(job, path) if Path(path).is_dir() else [Path(path)])
    ]
    facts = f"It ran for {used} of {limit}." if used and limit else ""
    code = code - 128 if code and code > 256 else code  # 256 and a signal's number.
    return Ending("finished", verdict, code, facts, list(dict.fromkeys(named)))


def _logs_named_after(job: str, folder: str) -> list[Path]:
    number = re.split(r"[.@\[]", job)[0]
    paths = itertools.chain(Path(folder).glob(f"*{number}*"), Path(folder).glob(f"*/*{number}*"))
    is_log = re.compile(
        rf"(?i)(.*\D)?{re.escape(number)}([-_.].*)?\.(out|err|log|ou|er)|.*\.[oe]{re.escape(number)}"
    )
    return sorted(path for path in paths if is_log.fullmatch(path.name))[:MAX_LOGS]


def explain(ending: Ending) -> tuple[str, Explanation]:
    """Return what happened in words, and its cause."""
    findings, read = Findings(), []
    for path in ending.logs:
        with contextlib.suppress(OSError):
            if path.is_file():
                _read(path, findings, bool(ending.restarts) and ending.verdict != "preempted")
                read.append(path)
    found = explanations.conclude(findings)
    if ending.verdict == "completed":
        return f"It ended with exit code 0. {ending.facts}".strip(), Explanation(None, "")
    # A hang explains the time limit, but what a job printed as it was killed does not.
    if (cause := _VERDICTS.get(ending.verdict)) and found.cause not in (cause, "job-hung"):
        if not (found.cause and cause == "walltime-exceeded" and found.cause != "killed-by-signal"):
            found = explanations.of_cause(cause)
    elif ending.verdict == "cancelled" and found.cause in (None, "killed-by-signal"):
        said = "It was cancelled, by you or an administrator."
        return f"{said} {ending.facts}".strip(), Explanation(None, "")
    elif read:
        found = explanations.with_exit_code(found, ending.exit_code or 0)
    if read:
        about_log = f"Its log is {read[0]}."
    elif ending.logs and not ending.logs[0].parent.is_dir():
        folder = ending.logs[0].parent
        about_log = f"It could not write its log: there is no folder {folder}."
        remedies = (f"Make {folder}, and submit the job again.",)
        found = found if found.cause else Explanation(None, "", remedies=remedies)
    else:
        about_log = "Its log was not found: give that to `outboard explain`."
    said = found.summary if found.cause else f"It failed, with exit code {ending.exit_code}."
    return " ".join(filter(None, (said, ending.facts, about_log))), found


def _read(path: Path, findings: Findings, skips_earlier_runs: bool) -> None:
    """A job that was queued again has every run in one log. Lines keep their numbers."""
    start = 0
    if skips_earlier_runs:
        offset = 0
        for block in logs.blocks_of(path, lambda _: None):
            start = max([start, *(offset + found.end() for found in _NEW_RUN.finditer(block))])
            offset += len(block)
    scanner = Scanner(findings, str(path).encode(errors="replace").decode())
    for block in logs.blocks_of(path, lambda _: None):
        skipped = block[:start]
        scanner.feed(b"\n" * skipped.count(b"\n") + block[start:])
        start -= len(skipped)
    scanner.finish()
