"""Talk to the scheduler: submit a script, and ask why a job waits."""

import re
import shutil
from pathlib import Path

import msgspec

from outboard.errors import BadSetting, SchedulerFailed
from outboard.process import children

SECONDS = 60
_SMALLER = "Ask for less time or fewer nodes: a small, short job fits into gaps between others."
_RESUBMIT = "Cancel it, and submit it again within the limits. `outboard job check` shows them."
_WAIT_FOR_OWN = "The job starts when some of those jobs end. Cancel any that you no longer need."
# The first pattern that the scheduler's reason has: what it means, and what would help.
_REASONS = (
    (
        r"Can Never Run|BadConstraints|PartitionConfig|Partition(Node|Time)Limit|PerJob"
        r"|WallDuration|QOSMin|Invalid(Account|QOS)|NotAllowed",
        "It can never start as it is: it asks for something that the queue does not allow or have.",
        _RESUBMIT,
    ),
    (
        r"DependencyNeverSatisfied",
        "It can never start: a job that it depends on has failed.",
        "Cancel it, and submit it again once that job has succeeded.",
    ),
    (
        r"(?i)depend",
        "It waits for another job that it depends on.",
        "Let that job end, or submit this one without the dependency.",
    ),
    (r"JobHeldUser", "You have put it on hold.", "Release it: `scontrol release {id}`."),
    (
        r"JobHeldAdmin|requeued held|too many failed attempts",
        "It is on hold, by an administrator or after failing to start.",
        "Ask the site's support.",
    ),
    (
        r"(?i)^held|job held",
        "It is on hold.",
        "Release it with `qrls {id}`. If that is refused, ask the site's support.",
    ),
    (
        r"BeginTime|^waiting$",
        "It was told not to start before a set time.",
        "Submit it again without that time.",
    ),
    (
        r"(Assoc|QOS)\w*(Minutes|Mins)\b|(?i:insufficient (funds|allocation|balance))",
        "Your account has too few hours left for it.",
        "Ask for less time, or for more hours on the account.",
    ),
    (
        r"^Assoc|^QOS|Max\w+PerAccount|ArrayTaskLimit|(?i:reached .*limit|limit .*reached"
        r"|would exceed|max_run)",
        "You, or your group, already run as much as a limit allows.",
        _WAIT_FOR_OWN,
    ),
    (
        r"(?i)maintenance|reservation|dedicated time",
        "Its nodes are reserved, often for maintenance, before it could end.",
        "Ask for a time that ends before the reservation starts.",
    ),
    (
        r"ReqNodeNotAvail|Nodes required|NodeDown|Partition(Down|Inactive)|(?i:queue not started"
        r"|offline)",
        "Nodes that it needs are down, drained or reserved.",
        "Name no particular nodes, ask for less time, or use another queue.",
    ),
    (
        r"Priority|(?i:top job|starving|strict (fifo|ordering))",
        "Jobs of higher priority are ahead of it.",
        _SMALLER,
    ),
    (
        r"Resources|Licenses|(?i:insufficient amount|not enough (free|total)"
        r"|no available resources|placement set)",
        "It waits for enough nodes or GPUs to come free.",
        _SMALLER,
    ),
    (r"^(None)?$", "The scheduler has not looked at it yet.", "Ask again in a minute."),
)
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


class JobStatus(msgspec.Struct, frozen=True):
    job: str
    state: str
    reason: str  # In the scheduler's words.
    meaning: str
    remedy: str | None = None
    expected_start: str | None = None


def scheduler_here() -> str | None:
    """Slurm comes with a qsub of its own, so it is looked for first."""
    return next(
        (
            name
            for name, program in (("slurm", "squeue"), ("pbs", "qstat"))
            if shutil.which(program)
        ),
        None,
    )


def _ask(*command: str) -> str:
    if not shutil.which(command[0]):
        raise SchedulerFailed(
            f"There is no {command[0]} here.", "Run this on the cluster's login node."
        )
    outcome = children.run_one(command, SECONDS)
    if outcome.exit_code is None:
        raise SchedulerFailed(
            f"{command[0]} gave no answer in {SECONDS} s.",
            "Look at the queue before you try again.",
        )
    if outcome.exit_code != 0:
        raise SchedulerFailed(f"{command[0]} refused: {outcome.output.strip()[-1000:]}")
    return outcome.output


def submit(path: Path, scheduler: str) -> str:
    command = ("sbatch", "--parsable") if scheduler == "slurm" else ("qsub",)
    said = _ask(*command, str(path.absolute()))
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
    state, reason, start = _from_slurm(job) if scheduler == "slurm" else _from_pbs(job)
    if state not in ("pending", "queued", "held", "waiting"):
        return JobStatus(job, state, reason, f"It is not waiting: it is {state}.")
    words = reason or ("" if state in ("pending", "queued") else state)
    for pattern, meaning, remedy in _REASONS:
        if re.search(pattern, words):
            return JobStatus(job, state, reason, meaning, remedy.format(id=job), start)
    return JobStatus(job, state, reason, f"The scheduler says: {reason}.", None, start)


def _from_slurm(job: str) -> tuple[str, str, str | None]:
    found = re.search(
        r"(?m)^([A-Z_]+)\|(.*)\|(.*)$",
        _ask("squeue", "-h", "-t", "all", "-j", job, "-o", "%T|%r|%S"),
    )
    if not found:
        raise SchedulerFailed(
            f"Job {job} is not in the queue.", f"`sacct -j {job}` shows how it ended."
        )
    return found[1].lower(), found[2], None if found[3] == "N/A" else found[3]


def _from_pbs(job: str) -> tuple[str, str, str | None]:
    """Read qstat's text. Its JSON can be invalid, and Torque has none."""
    text = re.sub(r"\r?\n\t", "", _ask("qstat", "-f", job))  # qstat wraps long values.
    fields = dict(re.findall(r"(?m)^ +([\w.]+) = (.*?)\s*$", text))
    state = _PBS_STATES.get(fields.get("job_state", ""), "in an unknown state")
    reason = (
        "dependency" if state == "held" and fields.get("depend") else str(fields.get("comment", ""))
    )
    return state, reason, fields.get("estimated.start_time")
