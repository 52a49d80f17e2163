"""Check how a job script starts its ranks."""

import re
from collections.abc import Iterator

from outboard.schedulers.findings import Finding, Mistake, Note
from outboard.schedulers.reading import Script

BARE_PYTHON = r"(?<![\w/.$-])(python[\d.]*|torchrun|accelerate|deepspeed|outboard)\s"
_TORCHRUN = r"\btorchrun\b|torch\.distributed\.(run|launch)"
_OWN_RANKS = rf"{_TORCHRUN}|accelerate launch|\bdeepspeed |fabric run"
_LAUNCHER = (
    r"\b(srun|mpiexec|mpirun|aprun|ibrun|pbsdsh|pbs_tmrsh|pdsh|ssh|deepspeed)\b|outboard launch"
)
_ASSIGNMENTS = r"""(\w+=(?:"[^"]*"|'[^']*'|\$\([^)]*\)|`[^`]*`|[^\s"'`(])*+\s*)*+"""
# Commands that surely stay on their node. Of Python, only a script: a module may be a launcher.
_STAYS = re.compile(
    rf"((time|exec|nohup|export|then|do|else)\s+)*{_ASSIGNMENTS}"
    r"($|(cd|echo|printf|set|unset|module|ml|conda|mamba|source|\.|mkdir|cp|mv|rm|ln|ls|cat|date"
    r"|hostname|pwd|which|env|printenv|ulimit|nvidia-smi|pip|sleep|wait|exit|eval \S+conda"
    r"|\S*torchrun|\S*python[\d.]*\s+(-u\s+)?(\S+\.py|-m torch\.distributed\.\w+))(\s|$))"
)
_NODE_RANK = re.compile(
    r"""(--(?:node|machine)[-_]rank|--rank|\b(?:NODE_)?RANK)[= ]+["']?\$\{?(\w+)"""
)
_PER_TASK = r"SLURM_(NODEID|PROCID)|PMI_RANK|PALS_(RANKID|NODEID)|OMPI_COMM_WORLD_RANK|PBS_NODENUM"


def check(script: Script) -> Iterator[Finding]:
    nodes, gpus = script.request.nodes or 1, script.request.gpus_per_node
    has_peers = nodes * (gpus or 1) > 1
    if has_peers and script.number("gpus-per-task") == 1 and script.text("gpu-bind") != "none":
        problem = "--gpus-per-task hides the other GPUs from each rank, which can break NCCL."
        remedy = "Use --gpus-per-node, or add --gpu-bind=none."
        yield Note("gpus-per-task", script.options["gpus-per-task"][0], problem, remedy)
    if nodes > 1:
        yield from _spreading(script, nodes)
        yield from _early_ranks(script)
    if "$" in (script.text("nodes", "select") or "") or not (gpus and _has_known_nodes(script)):
        return
    for line, command in script.commands:
        ranks = _ranks_started(script, command, nodes)
        has_own = re.search(f"{_TORCHRUN}|outboard launch", command)
        # One process on each node may well drive all of its GPUs.
        if ranks and ranks != nodes * gpus and (has_own or ranks not in (1, nodes)):
            problem = (
                f"It starts {ranks} rank(s), and the job has {nodes * gpus} GPU(s): {nodes} "
                f"node(s) with {gpus}."
            )
            remedy = "Start one rank for each GPU. `outboard launch SCRIPT` counts them."
            kind = Mistake if has_own and ranks > nodes * gpus else Note
            yield kind("ranks-and-gpus", line, problem, remedy)


def _has_known_nodes(script: Script) -> bool:
    """With only tasks or GPUs in all, Slurm takes as many nodes as those need."""
    is_open = script.scheduler == "pbs" or (
        script.text("nodes") or (script.text("ntasks") and not script.text("gpus"))
    )
    return bool(script.request.nodes) or not is_open


def _spreading(script: Script, nodes: int) -> Iterator[Finding]:
    if script.first(_LAUNCHER):
        return
    parts = (part for _, text in script.commands for part in re.split(r"&&|\|\||;", text))
    is_plain = all(_STAYS.match(part.strip()) for part in parts)
    # A program that is told of the other nodes may start itself there.
    is_told = script.first(r"(?i)NODEFILE|NODELIST|hostfile") and not script.first(_TORCHRUN)
    # PBS may put all the chunks on one node, unless it is told to scatter them.
    is_apart = script.scheduler == "slurm" or not script.first("--standalone")
    line = script.first(BARE_PYTHON)
    if line and is_plain and is_apart and not is_told:
        problem = (
            f"It asks for {nodes} nodes, but with no srun or mpiexec it runs only on the first."
        )
        yield Mistake("no-launcher", line, problem, "Start the program with `outboard launch`.")
    else:
        problem = f"It asks for {nodes} nodes, and has no srun or mpiexec."
        remedy = "Check that what it runs starts itself on the others."
        yield Note("no-launcher", line, problem, remedy)


def _early_ranks(script: Script) -> Iterator[Finding]:
    """The batch shell is task 0, and fills in its own number before the launcher runs."""
    if script.first(r"rdzv[-_]backend[= ]+.?(c10d|etcd)"):  # torchrun then numbers them itself.
        return
    early: set[str] = set()  # Variables that hold that number, or a command with it.
    ranks: set[str] = set()  # Those of them that are a command.
    for line, command in script.commands:
        seen = _as_expanded(command)
        used = set(re.findall(r"\$\{?(\w+)", seen))
        given = {name for _, name in _NODE_RANK.findall(seen)}
        is_wrong = bool(given & early or used & ranks) or any(
            re.fullmatch(_PER_TASK, name) for name in given
        )
        start = re.match(rf"(time |exec )?{_ASSIGNMENTS}(srun|mpiexec|mpirun)\b(.*)", command)
        is_single = start and _flag(start[4].partition(" python")[0], "--nodes|-N|--ntasks|-n") == 1
        if start and is_wrong and not is_single:
            problem = (
                f"The batch shell fills in the rank before {start[3]} runs, so every node gets "
                "rank 0."
            )
            remedy = "Put the command in bash -c '…', or use `outboard launch`."
            yield Mistake("rank-expanded-early", line, problem, remedy)
        elif setting := re.match(r"(?:export )?(\w+)=", command):
            early -= {setting[1]}
            ranks -= {setting[1]}
            if re.fullmatch(rf"""(export )?\w+="?\$\{{?({_PER_TASK})(:-0)?\}}?"?""", seen):
                early.add(setting[1])
            elif is_wrong and "--" in seen:
                ranks.add(setting[1])


def _as_expanded(command: str) -> str:
    """Drop each `$` that this shell leaves alone: in single quotes, or after a backslash."""
    pieces = re.findall(r"""\\.|"(?:\\.|[^"\\])*"?|'[^']*'?|[^\\"']+""", command)
    return "".join(p.replace("$" if p[0] == "'" else "\\$", "") for p in pieces)


def _flag(command: str, names: str) -> int | None:
    found = re.search(rf"(?<!\S)(?:{names})[= ]*(\d{{1,7}})(?!\S)", command)
    return int(found[1]) if found else None


def _ranks_started(script: Script, command: str, nodes: int) -> int | None:
    """Return None if it starts no training, or the number is not plain."""
    if "outboard launch" in command:
        each = _flag(command, "--gpus-per-node")
        return each and each * (_flag(command, "--nodes") or nodes)
    outer = re.search(r"\b(srun|mpiexec|mpirun)\b((?!python|torchrun|\.py).)*", command)
    if not re.search(rf"python|\.py\b|{_OWN_RANKS}", command) or re.match(
        r"(export )?\w+=[\"']", command
    ):
        return None
    copies: int | None = 1
    if outer:
        flags = outer[0]
        each = _flag(flags, "--ntasks-per-node|--?ppn|--?npernode")
        copies = _flag(flags, "--ntasks|--?np|-n") or (
            each and each * (_flag(flags, "--nodes|-N") or nodes)
        )
        if not copies and not re.search(r"\$|--map-by|pernode|-N|--nodes", flags):
            each = script.number("ntasks-per-node", "mpiprocs", "ppn")
            copies = script.number("ntasks") or (each or 1) * nodes
    elif nodes > 1:  # It may be one of several, each started on its own node.
        return None
    if re.search(_TORCHRUN, command):
        is_plain = "$" not in command.partition(".py")[0]
        inner = _flag(command, "--nproc[-_]per[-_]node") if "nproc" in command else is_plain
        return (copies and inner and copies * inner) or None
    return copies if outer and not re.search(_OWN_RANKS, command) else None
