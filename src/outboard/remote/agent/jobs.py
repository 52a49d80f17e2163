"""This account's batch jobs. Each is a folder in the shared home, so any login host will do.

| File | Holds |
|---|---|
| `job.json`, `job.sh`, `id` | Its scheduler and kind; its script; the scheduler's number for it |
| `job.log` | What its script, its server or the scheduler printed |
| `task` | What it runs. That may hold secrets, so it goes when the job has ended. |
| `wanted`, `listening` | For a server: the laptop's last sign of life; where the server is |
| `over` | That the scheduler is done with it |
"""

import contextlib
import math
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outboard.errors import CannotRun
from outboard.process import children
from outboard.remote.agent.base import ROOT, read_record, write_record
from outboard.remote.agent.spawning import variables_with

JOBS = ROOT / "jobs"
QUEUED, RUNNING, OVER = "queued", "running", "over"
LOG_TAIL_BYTES = 4 << 10
_ASK_SECONDS, _END_SECONDS, _LONGEST_PAUSE_SECONDS = 60, 15, 30
_QUESTIONS = ("squeue", "sinfo", "scontrol", "sacct", "qstat", "pbsnodes")
_SLURM_STATES = {
    **dict.fromkeys(("PD", "CF", "RQ", "RH", "RF", "RD"), QUEUED),
    **dict.fromkeys(("R", "S", "ST", "SI", "RS", "CG", "SO"), RUNNING),
}
_PBS_STATES = {**dict.fromkeys("QHWT", QUEUED), **dict.fromkeys("RSUE", RUNNING)}
_FORGOTTEN = re.compile("Invalid job id|Unknown Job Id|Job has finished")

# By job: when the scheduler was first asked and last, and what it said.
_answers: dict[tuple[str, str], tuple[float, float, str]] = {}


def schedulers_here() -> list[str]:
    """Slurm comes with a qsub of its own, so it is first."""
    programs = (("slurm", "sbatch"), ("pbs", "qsub"))
    return [name for name, program in programs if shutil.which(program)]


def login_variables(names: list[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def ask_scheduler(words: list[str], seconds: float) -> list[Any]:
    """The laptop reads the answers, since it has the code for that."""
    assert words[0] in _QUESTIONS
    outcome = children.run_one(words, seconds, splits_output=True)
    return [outcome.exit_code, outcome.output, outcome.errors]


def outside_any_job() -> dict[str, str]:
    """A login may itself be inside a job, whose variables Slurm's commands would take up."""
    every = variables_with().items()
    return {k: v for k, v in every if not re.match("SLURM_(?!CONF)|RGPU_(OP)?SERVER", k)}


@dataclass(frozen=True)
class Job:
    name: str

    @property
    def folder(self) -> Path:
        return JOBS / self.name

    @property
    def record(self) -> dict[str, Any]:
        return read_record(self.folder / "job.json")

    @property
    def is_slurms(self) -> bool:
        return bool(self.record.get("scheduler") == "slurm")

    @property
    def id(self) -> str:
        return self._text("id").strip()

    @property
    def log(self) -> str:
        with contextlib.suppress(OSError), (self.folder / "job.log").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
        return ""

    def _text(self, name: str) -> str:
        with contextlib.suppress(FileNotFoundError), (self.folder / name).open() as file:
            return file.read(200)
        return ""

    def create(self, described: dict[str, Any], task: bytes = b"") -> None:
        """Asking again, as after a broken link, submits nothing."""
        if self.id:
            return
        record = {name: value for name, value in described.items() if name != "script"}
        write_record(self.folder / "job.json", record | {"started": time.time()})
        (self.folder / "job.sh").write_bytes(os.fsencode(described["script"]))
        (self.folder / "task").write_bytes(task)
        (self.folder / "wanted").touch()
        try:
            self.submit()
        except CannotRun:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def submit(self) -> None:
        if self.is_slurms:
            command = ["sbatch", "--parsable", "--export=ALL", "--output=job.log", "job.sh"]
        else:
            command = ["qsub", "-o", "job.log", "job.sh"]
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=self.folder,
            env=outside_any_job(),
        )
        if done.returncode or not (found := re.search(rb"(?m)^\d[\w.-]*", done.stdout)):
            said = (done.stderr + done.stdout).decode(errors="replace").strip()[-1000:]
            raise CannotRun(
                f"{command[0]} refused the job: {said}",
                "\nCheck --account, --queue, --time, --gpus and --ram against the site's limits.",
            )
        (self.folder / "id").write_bytes(found[0])
        (self.folder / "over").unlink(missing_ok=True)

    def state(self, is_fresh: bool = False) -> str:
        """The longer it stays the same, the less often is the scheduler asked."""
        key, now = (self.name, self.id), time.monotonic()
        if not key[1] or (self.folder / "over").exists():
            return OVER
        since, asked, state = _answers.get(key, (now, -math.inf, QUEUED))
        if is_fresh or now - asked > min(0.25 + (now - since) / 10, _LONGEST_PAUSE_SECONDS):
            answer = self._ask(key[1]) or state
            _answers[key] = since if answer == state else now, now, answer
            if (state := answer) == OVER and key[1] == self.id:
                with contextlib.suppress(OSError):
                    (self.folder / "task").unlink(missing_ok=True)
                    (self.folder / "over").touch()
        return state if key[1] == self.id else QUEUED

    def expect_change(self) -> None:
        key = self.name, self.id
        if key in _answers:
            _answers[key] = time.monotonic(), -math.inf, _answers[key][2]

    def _ask(self, number: str) -> str | None:
        """Return None if the scheduler does not answer. The job may well be running then."""
        slurm = ["squeue", "-h", "-t", "all", "-j", number, "-o", "state = %t"]
        outcome = children.run_one(
            slurm if self.is_slurms else ["qstat", "-f", number], _ASK_SECONDS
        )
        if found := re.search(r"(?m)^ *(?:job_)?state = (\w+)", outcome.output):
            return (_SLURM_STATES if self.is_slurms else _PBS_STATES).get(found[1], OVER)
        return OVER if outcome.exit_code == 0 or _FORGOTTEN.search(outcome.output) else None

    def send(self, name: str) -> None:
        """Signal the process that its script has become."""
        slurm, pbs = ["scancel", "--batch", f"--signal={name}"], ["qsig", "-s", name]
        children.run_one([*(slurm if self.is_slurms else pbs), self.id], _ASK_SECONDS)

    def cancel(self) -> None:
        if self.state(is_fresh=True) != OVER:
            children.run_one(["scancel" if self.is_slurms else "qdel", self.id], _ASK_SECONDS)
            self.await_end(_END_SECONDS)

    def await_end(self, seconds: float) -> None:
        started = time.monotonic()
        while (
            self.state(is_fresh=True) != OVER and (waited := time.monotonic() - started) < seconds
        ):
            time.sleep(0.1 + waited / 4)

    def remove(self) -> None:
        self.cancel()
        if self.state() == OVER or not self.id:
            shutil.rmtree(self.folder, ignore_errors=True)


def named(name: str) -> Job:
    if not re.fullmatch("[a-z0-9-]{1,60}", name) or not Job(name).record:
        raise CannotRun(f"The host no longer has the job of {name[:60]}.", "It was removed there.")
    return Job(name)


def every() -> list[Job]:
    return [job for path in sorted(JOBS.glob("*")) if (job := Job(path.name)).record]


def scheduler_of(name: str) -> str:
    return str(named(name).record["scheduler"])


def remove_job(name: str) -> None:
    with contextlib.suppress(CannotRun):
        named(name).remove()
