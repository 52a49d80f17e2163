"""Talk to the scheduler: submit a script, and ask what has become of a job."""

import re
from pathlib import Path

import msgspec

from outboard.errors import BadSetting, SchedulerFailed
from outboard.explain.explanations import Explanation
from outboard.schedulers import endings, pbs, slurm
from outboard.schedulers.asking import ask, ask_briefly, scheduler_here
from outboard.schedulers.reasons import meaning_of

_PBS_STATES = {
    "Q": "queued",
    "H": "held",
    "W": "waiting",
    "T": "queued",
    "R": "running",
    "B": "running",
    "E": "ending",
    "F": "finished",
    "C": "finished",
    "X": "finished",
    "S": "suspended",
}
_SLURM_LIVE = (
    *("running", "configuring", "completing", "resizing", "signaling"),
    *("stage_out", "stopped", "suspended"),
)


class Queue(msgspec.Struct, frozen=True):
    name: str
    running: int
    waiting: int
    place: int | None  # From 1, among those that wait.


class JobStatus(msgspec.Struct, frozen=True):
    job: str
    state: str
    reason: str  # In the scheduler's words.
    meaning: str
    remedy: str | None = None
    expected_start: str | None = None
    restarts: int | None = None
    queue: Queue | None = None
    hours_left: dict[str, float] | None = None  # Of the user's allocation, by what it counts.
    exit_code: int | None = None
    diagnosis: Explanation | None = None

    @property
    def is_waiting(self) -> bool:
        return self.state.startswith(("pending", "requeue", "queued", "held", "waiting"))


def lines_of(status: JobStatus) -> list[str]:
    reason = f" ({status.reason})" if status.reason not in ("", "None") else ""
    lines = [f"Job {status.job} is {status.state}{reason}.", status.meaning]
    if waiting := status.queue:
        place = f" It is number {waiting.place}." if waiting.place else ""
        lines.append(
            f"In {waiting.name}, {waiting.running} job(s) run and {waiting.waiting} wait.{place}"
        )
    if status.hours_left:
        left = ", ".join(f"{hours:,g} {unit} hours" for unit, hours in status.hours_left.items())
        lines.append(f"Your allocation has {left} left.")
    if status.expected_start:
        lines.append(f"The scheduler expects it to start at {status.expected_start}.")
    return lines


def submit(path: Path, scheduler: str) -> str:
    command = ("sbatch", "--parsable") if scheduler == "slurm" else ("qsub",)
    said = ask(*command, str(path.absolute()))
    if not (found := re.search(r"(?m)^(\d+(?:\[\])?(?:\.[\w.-]+)?)(;\S+)?\s*$", said)):
        raise SchedulerFailed(
            f"{command[0]} named no job: {said.strip()[-1000:]}",
            "Look at the queue before you try again.",
        )
    return found[1]


def why(job: str) -> JobStatus:
    if not re.fullmatch(r"\d{1,20}([_+]\d{1,9}|\[\d{0,9}\])?([.@][\w.@-]{1,200})?", job):
        raise BadSetting(
            f"{job[:40]!r} is not a job's id.", "Give the number that submitting printed."
        )
    scheduler = scheduler_here()
    if scheduler is None:
        raise SchedulerFailed(
            "There is no squeue or qstat here.", "Run this on the cluster's login node."
        )
    return _from_slurm(job) if scheduler == "slurm" else _from_pbs(job)


def _not_waiting(job: str, state: str, reason: str) -> JobStatus:
    return JobStatus(job, state, reason, f"It is not waiting: it is {state}.")


def _ended(job: str, reason: str, ending: endings.Ending) -> JobStatus:
    meaning, diagnosis = endings.explain(ending)
    status = JobStatus(job, ending.state, reason, meaning, next(iter(diagnosis.remedies), None))
    return msgspec.structs.replace(
        status,
        restarts=ending.restarts,
        exit_code=ending.exit_code,
        diagnosis=diagnosis if diagnosis.cause or diagnosis.line else None,
    )


def _from_slurm(job: str) -> JobStatus:
    listed = ask_briefly("squeue", "-h", "-t", "all", "-j", job, "-o", "%T|%r|%S")
    rows = [(s.lower(), *rest) for s, *rest in re.findall(r"(?m)^([A-Z_]+)\|(.*)\|(.*)$", listed)]
    fields = slurm.job_fields(job)
    waiting = [row for row in rows if row[0] == "pending" or row[0].startswith("requeue")]
    if not waiting:
        if live := [row for row in rows if row[0] in _SLURM_LIVE]:
            return _not_waiting(job, *live[0][:2])
        if ending := endings.in_slurm(job, fields):
            return _ended(job, rows[0][1] if rows else "", ending)
        if rows:
            return _not_waiting(job, *rows[0][:2])
        ask("squeue", "-h", "--me")  # Raises if Slurm is only out of reach.
        raise SchedulerFailed(
            f"Job {job} is not in the queue, and Slurm has no record of it.",
            "Check the number. If you have its log, give that to `outboard explain`.",
        )
    state, reason, start = waiting[0]
    meaning, remedy = meaning_of(reason, job)
    restarts = int(fields["Restarts"]) if fields.get("Restarts", "").isdecimal() else None
    if restarts and reason in ("BeginTime", "None"):
        meaning, remedy = "Slurm lets such a job pause for about two minutes.", None
    if restarts:
        meaning = f"It has run, was preempted or stopped, and is queued again. {meaning}"
    user = fields.get("UserId", "").partition("(")[0]
    hours = slurm.hours_left(fields["Account"], user, fields["QOS"]) if "QOS" in fields else {}
    queue = _slurm_queue(job, fields["Partition"]) if "Partition" in fields else None
    expected = None if start == "N/A" else start
    return JobStatus(job, state, reason, meaning, remedy, expected, restarts, queue, hours or None)


def _slurm_queue(job: str, partition: str) -> Queue | None:
    listed = ask_briefly("squeue", "-h", "-p", partition, "-t", "PD,R", "-S", "-p,i", "-o", "%t %i")
    rows = re.findall(r"(?m)^(PD|R) (\S+)$", listed)
    waiting = [name for state, name in rows if state == "PD"]
    is_it = [name == job or name.startswith(f"{job.partition('_')[0]}_[") for name in waiting]
    place = is_it.index(True) + 1 if any(is_it) else None
    return Queue(partition, len(rows) - len(waiting), len(waiting), place) if rows else None


def _from_pbs(job: str) -> JobStatus:
    # Only -x shows a job that has ended. To Torque it means XML, so it is not tried first.
    fields = pbs.fields_in(ask_briefly("qstat", "-f", job) or ask("qstat", "-x", "-f", job))
    state = _PBS_STATES.get(fields.get("job_state", ""), "in an unknown state")
    reason = "dependency" if state == "held" and fields.get("depend") else fields.get("comment", "")
    if state == "finished":
        return _ended(job, reason, endings.in_pbs(job, fields))
    if state not in ("queued", "held", "waiting"):
        return _not_waiting(job, state, reason)
    meaning, remedy = meaning_of(reason or ("" if state == "queued" else state), job)
    restarts = int(fields["run_count"]) if fields.get("run_count", "").isdecimal() else None
    if restarts:
        meaning = f"It has run, was preempted or stopped, and is queued again. {meaning}"
    name, queue = fields.get("queue", ""), None
    counts = dict(re.findall(r"(\w+):(\d{1,9})", pbs.queues().get(name, {}).get("state_count", "")))
    if counts:
        queue = Queue(name, int(counts.get("Running", 0)), int(counts.get("Queued", 0)), None)
    start = fields.get("estimated.start_time")
    return JobStatus(job, state, reason, meaning, remedy, start, restarts, queue)
