"""What every command's help has: -h, plain placeholders, and an example."""

import functools
import re
from typing import Any

EXAMPLES = {
    "": "run --host me@gpubox train.py",
    "run": "run --host me@gpubox train.py --epochs 3",
    "runs": "runs list",
    "runs list": "runs list",
    **{
        f"runs {name}": f"runs {name} train-3f9a2c"
        for name in ("logs", "attach", "stop", "resubmit", "fetch", "remove")
    },
    "deploy": "deploy me@gpubox",
    "serve": "serve --device cuda:0",
    "explain": "explain slurm-1234.out",
    "doctor": "doctor --host me@gpubox",
    "gpus": "gpus --min-free 20G",
    "watch": "watch --retry train.py",
    "report": "report --log job.log -o problem.md",
    "profile": "profile train.py",
    "launch": "launch --gpus-per-node 4 train.py",
    **dict.fromkeys(("job", "job new"), "job new --nodes 2 --time 4h -o job.sh train.py"),
    "job check": "job check job.sh",
    "job submit": "job submit job.sh",
    "job why": "job why 1234",
    "lease": "lease --gpu-memory 10G --wait train.py",
    **dict.fromkeys(("lease list", "lease ls"), "lease list"),
    "lease release": "lease release 12",
    "lease renew": "lease renew 12 --for 4h",
    **dict.fromkeys(("workspace", "workspace deploy"), "workspace deploy lab --port 8888"),
    "workspace create": "workspace create lab --mount /data",
    "workspace start": "workspace start lab --num-gpus 2",
    "workspace run": "workspace run lab -- python train.py",
    "workspace stop": "workspace stop lab",
    "workspace retire": "workspace retire lab",
    "workspace list": "workspace list",
    "dashboard": "dashboard --once",
    **dict.fromkeys(("host", "host status"), "host status"),
    "host serve": "host serve --config host.toml",
    "host unit": "host unit > /etc/systemd/system/outboard-host.service",
    "host drain": "host drain 3 --reason 'new fan' --deadline 2h",
    "host resume": "host resume 3",
    "host usage": "host usage --since 7d",
    "host metrics": "host metrics > outboard.prom",
    **dict.fromkeys(("shim", "shim check"), "shim check --local ./my_program"),
    "shim serve": "shim serve",
    "shim build": "shim build",
}
_PLACEHOLDERS = {"int": "N", "float": "NUMBER", "path": "PATH", "file": "PATH"}
_RANGE = re.compile(r"  \[[-\d.e+<=>]*x[-\d.e+<=>]+\]|; [-\d.e+<=>]*x[-\d.e+<=>]+(?=\])")


def polish(command: Any, path: str = "") -> Any:
    command.context_settings = {**command.context_settings, "help_option_names": ["-h", "--help"]}
    if path in EXAMPLES:
        command.epilog = f"\b\nExample:\n  outboard {EXAMPLES[path]}"
    for each in command.params:
        if each.param_type_name == "argument":
            _name_plainly(each)
        else:
            each.get_help_record = functools.partial(_plain_record, each.get_help_record)
    for name, child in getattr(command, "commands", {}).items():
        polish(child, f"{path} {name}".strip())
    return command


def _plain_record(usual: Any, context: Any) -> tuple[str, str] | None:
    def placeholder(kind: re.Match[str]) -> str:
        return next((plain for name, plain in _PLACEHOLDERS.items() if name in kind[0]), "TEXT")

    if record := usual(context):
        return re.sub("<.+>", placeholder, record[0]), _RANGE.sub("", record[1])
    return None


def _name_plainly(argument: Any) -> None:
    """Typer would add braces, and Python's name for its type."""
    name = argument.metavar or argument.name.upper()
    shown = "SCRIPT [ARGUMENT]..." if name == "SCRIPT" else name
    argument.get_usage_pieces = lambda context: [shown]
    argument.get_help_record = lambda context: (name, argument.help) if argument.help else None
