"""Ask the scheduler that is here whether it could run a job script."""

import re
from collections.abc import Iterator
from pathlib import Path

from outboard.process import children
from outboard.schedulers import pbs, slurm
from outboard.schedulers.asking import BRIEF_SECONDS, NodeKind, scheduler_here
from outboard.schedulers.findings import Finding, Mistake, Note
from outboard.schedulers.reading import Script

_CHANGE = "Change the directives."
_PASSING = re.compile(
    r"(?i)Unable to contact|timed out|temporarily|down, drained|nodes are busy|MaxSubmit"
    r"|Required node not available|partition.*(inactive|drain)"
)


def check(script: Script, file: Path, may_try: bool) -> Iterator[Finding]:
    """`may_try` hands the script to the scheduler, which answers without making a job."""
    if not script.scheduler or scheduler_here() != script.scheduler:
        return
    if script.scheduler == "pbs":
        if queues := pbs.queues():
            yield from _in_pbs(script, queues)
            yield from _log_folders(script, "o", "e")
    elif partitions := slurm.partitions():
        found = list(_in_slurm(script, partitions))
        yield from found or (_tried(file) if may_try else ())
        if not slurm.makes_log_folders():
            yield from _log_folders(script, "output", "error")


def _line(script: Script, *names: str) -> int | None:
    return next((script.options[name][0] for name in names if name in script.options), None)


def _unknown(script: Script, kind: str, name: str, known: list[str]) -> Mistake:
    problem = f"There is no {kind} {name[:60]!r}."
    remedy = f"Use one of {', '.join(known[:30])}."
    return Mistake("job-rejected", _line(script, "partition", "q"), problem, remedy)


def _too_long(script: Script, where: str, limit: int | None) -> Iterator[Finding]:
    if limit and (asked := script.request.seconds or 0) > limit:
        problem = f"{where} allows {limit / 3600:g} hours, not {asked / 3600:g}."
        remedy = "Ask for less time. `outboard job new --requeue N` goes on over several jobs."
        kind = Note if script.text("qos", "reservation") else Mistake  # Those can lift the limit.
        yield kind("site-limit", _line(script, "time", "walltime"), problem, remedy)


def _too_many_gpus(script: Script, where: str, nodes: list[NodeKind]) -> Iterator[Finding]:
    most = max((sum(kind.gpus.values()) for kind in nodes), default=0)
    names = ("gpus-per-node", "ngpus", "gres-gpu")
    if 0 < most < (asked := script.number(*names) or 0):
        problem = f"A node of {where} has at most {most} GPU(s), not {asked}."
        yield Mistake("site-limit", _line(script, *names), problem, "Ask for more nodes instead.")


def _in_slurm(script: Script, partitions: list[slurm.Partition]) -> Iterator[Finding]:
    known = [each.name for each in partitions]
    names = (script.request.queue or "").split(",") if script.request.queue else []
    chosen = [each for each in partitions if each.name in names or (each.is_default and not names)]
    if names and not chosen:
        yield _unknown(script, "partition", names[0], known)
    elif chosen:
        where, limits = ",".join(each.name for each in chosen), [p.max_seconds for p in chosen]
        longest = None if None in limits else max(filter(None, limits), default=None)
        yield from _too_long(script, f"The partition {where}", longest)
        yield from _too_many_gpus(script, where, [kind for p in chosen for kind in p.nodes])


def _in_pbs(script: Script, queues: dict[str, dict[str, str]]) -> Iterator[Finding]:
    if (name := script.request.queue) and "@" not in name:
        if name not in queues:
            yield _unknown(script, "queue", name, list(queues))
            return
        limit = pbs.seconds_of(queues[name].get("resources_max.walltime", ""))
        yield from _too_long(script, f"The queue {name}", limit)
    yield from _too_many_gpus(script, "this cluster", pbs.nodes())


def _tried(file: Path) -> Iterator[Finding]:
    outcome = children.run_one(["sbatch", "--test-only", str(file.absolute())], BRIEF_SECONDS)
    if outcome.exit_code not in (0, None):
        said = re.sub(r"(?m)^(sbatch: )?(error: |allocation failure: )?", "", outcome.output)
        problem = f"Slurm refuses it: {'; '.join(said.strip().splitlines())[-500:]}"
        yield (Note if _PASSING.search(said) else Mistake)("job-rejected", None, problem, _CHANGE)


def _log_folders(script: Script, *names: str) -> Iterator[Finding]:
    missing: dict[Path, int] = {}
    for name in names:
        if name in script.options:
            line, path = script.options[name]
            folder = Path(script.text("chdir") or ".", path.rpartition(":")[2]).parent
            if not re.search("[%$]", str(folder)) and not folder.is_dir():
                missing.setdefault(folder, line)
    for folder, line in missing.items():
        problem = f"There is no folder {folder} for its log, so the job would leave none."
        yield Mistake("no-log-folder", line, problem, "Make it before you submit the job.")
