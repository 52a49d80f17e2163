"""Read what PBS's commands print. Their JSON can be invalid, and Torque has none."""

import re

from outboard.schedulers.asking import NodeKind, ask_briefly


def fields_in(text: str) -> dict[str, str]:
    unwrapped = re.sub(r"\r?\n\t", "", text)
    return dict(re.findall(r"(?m)^ +([\w.]+) = (.*?)\s*$", unwrapped))


def seconds_of(text: str) -> int | None:
    if not re.fullmatch(r"\d{1,9}(:\d{1,9}){0,2}", text):
        return None
    return sum(int(part) * 60**at for at, part in enumerate(text.split(":")[::-1]))


def queues() -> dict[str, dict[str, str]]:
    parts = re.split(r"(?m)^Queue: *(\S+)\s*?$", ask_briefly("qstat", "-Q", "-f"))
    return dict(zip(parts[1::2], map(fields_in, parts[2::2]), strict=True))


def nodes() -> list[NodeKind]:
    found = []
    for fields in map(fields_in, ask_briefly("pbsnodes", "-a").split("\n\n")):
        cores, gpus = (fields.get(f"resources_available.{n}", "") for n in ("ncpus", "ngpus"))
        if cores.isdecimal() and gpus.isdecimal():
            kind = fields.get("resources_available.gpu_type", "")
            found.append(NodeKind(fields.get("queue"), int(cores), {kind: int(gpus)}))
    return found
