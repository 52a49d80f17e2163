"""Read what Slurm's commands print. What a site has turned off is simply absent."""

import re
from dataclasses import dataclass

from outboard.schedulers.allocations import expand_hosts
from outboard.schedulers.asking import NodeKind, ask_briefly

_WHOLE_LINES = r"(?m)^ +(Command|WorkDir|StdOut|StdErr|Comment)=(.*)$"  # These may hold spaces.
_RECORDED = ("State", "ExitCode", "Elapsed", "Timelimit", "NodeList", "WorkDir")
_BUDGETS = {"gres/gpu": "GPU", "cpu": "CPU", "node": "node", "billing": "billing"}


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    max_seconds: int | None
    nodes: list[NodeKind]


def seconds_of(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,9}(?::\d{1,9}){0,2})", text.strip())
    if not found:
        return None
    parts = list(map(int, found[2].split(":")))
    if found[1]:  # Days, and then hours first.
        parts += [0] * (3 - len(parts))
    elif len(parts) == 1:  # Minutes.
        parts.append(0)
    return int(found[1] or 0) * 86400 + sum(n * 60**at for at, n in enumerate(parts[::-1]))


def gpus_in(gres: str) -> dict[str, int]:
    """Read a form such as gpu:a100:4(S:0-1),shard:8. Before 20.02, a job's has only indices."""
    found: dict[str, int] = {}
    for item in re.findall(r"(?:[^,(]|\([^)]*\))+", gres):
        if gpu := re.fullmatch(r"gpu((?::[^:(]+)*)(?:\((?:IDX:([\d,-]+)|.*)\))?", item):
            names = [name for name in gpu[1].split(":") if name not in ("", "(null)")]
            is_counted = bool(names) and names[-1].isdecimal()
            count = int(names.pop()) if is_counted else len(expand_hosts(f"[{gpu[2] or 0}]"))
            kind = names[0] if names else ""
            found[kind] = found.get(kind, 0) + count
    return found


def job_fields(job: str) -> dict[str, str]:
    """Slurm keeps these until some minutes after the job's end. Of an array, take the first."""
    text = ask_briefly("scontrol", "show", "job", job).partition("\n\n")[0]
    fields = re.findall(r"(?<!\S)([A-Z][\w/:]*)=(\S*)", re.sub(_WHOLE_LINES, "", text))
    return dict(fields) | dict(re.findall(_WHOLE_LINES, text))


def gpus_by_node(job: str) -> tuple[dict[str, int], bool]:
    """Return a running job's GPUs, and whether it asked for them by task."""
    text = ask_briefly("scontrol", "--details", "show", "job", job)
    lines = re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES(?:_IDX)?=(\S*)", text)
    counts = {
        host: sum(gpus_in(gres).values()) for hosts, gres in lines for host in expand_hosts(hosts)
    }
    return counts, bool(re.search(r"TresPerTask=\S*gpu|NtasksPerTRES", text))


def record_of(job: str) -> dict[str, str]:
    """Ask the accounting database, which keeps a job for good. Of an array, take a failed one."""
    text = ask_briefly("sacct", "-nPX", "-j", job, f"--format={','.join(_RECORDED)}")
    rows = [line.split("|", len(_RECORDED) - 1) for line in text.splitlines()]
    records = [dict(zip(_RECORDED, row, strict=True)) for row in rows if len(row) == len(_RECORDED)]
    return min(records, key=lambda record: record["State"] == "COMPLETED", default={})


def partitions() -> list[Partition]:
    found: dict[str, Partition] = {}
    text = ask_briefly("sinfo", "--noheader", "--exact", "--all", "--format=%P|%l|%c|%D|%G")
    for name, star, limit, cores, count, gres in re.findall(
        r"(?m)^([^|*\s]+)(\*?)\|([^|]*)\|(\d{1,6})\+?\|(\d{1,7})\|(.*?)\s*$", text
    ):
        partition = found.setdefault(name, Partition(name, bool(star), seconds_of(limit), []))
        partition.nodes.append(NodeKind(name, int(cores), gpus_in(gres), int(count)))
    return list(found.values())


def makes_log_folders() -> bool:
    found = re.search(r"(\d+)\.\d+", ask_briefly("sbatch", "--version"))
    return not found or int(found[1]) >= 23


def hours_left(account: str, user: str, qos: str) -> dict[str, float]:
    """Return the least that the limits of the account, this user in it, and the QOS leave."""
    show = ("scontrol", "--oneliner", "show", "assoc_mgr")
    accounts = ask_briefly(*show, f"accounts={account}", "flags=assoc").splitlines()
    lines = [line for line in accounts if re.search(rf"UserName=( |{re.escape(user)}\()", line)]
    lines += ask_briefly(*show, f"qos={qos}", "flags=qos").splitlines()
    left: dict[str, float] = {}
    for limits in re.findall(r"GrpTRESMins=(\S+)", "\n".join(lines)):
        for name, limit, used in re.findall(r"([\w/:]+)=(\d{1,18})\((\d{1,18})\)", limits):
            unit, hours = _BUDGETS.get(name, name), max(int(limit) - int(used), 0) / 60
            left[unit] = min(left.get(unit, hours), hours)
    return {unit: round(hours, 1) for unit, hours in left.items()}
