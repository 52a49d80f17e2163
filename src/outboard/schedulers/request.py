"""What a job asks of the scheduler, and whether its site allows that."""

from collections.abc import Iterator
from dataclasses import dataclass

from outboard.schedulers.sites import Site


@dataclass(frozen=True)
class Request:
    """None is not given, or not known."""

    nodes: int | None = None
    gpus_per_node: int | None = None
    seconds: int | None = None
    account: str | None = None
    queue: str | None = None
    ram_bytes: int | None = None  # On each node.
    cores_per_rank: int | None = None
    gpu_type: str | None = None
    qos: str | None = None
    array: str | None = None
    requeues: int | None = None
    directives: tuple[str, ...] = ()  # Further ones, as the scheduler takes them.


def warning_seconds(limit_seconds: int | None) -> int:
    """How long before a job's end its ranks are told to save."""
    return min(120, (limit_seconds or 240) // 2)


def objections(request: Request, site: Site) -> Iterator[str]:
    if site.needs_account and not request.account:
        yield f"{site.name} needs an account, which is your project's code."
    nodes, gpus, name = request.nodes or 1, request.gpus_per_node or 0, request.queue or site.queue
    if site.gpus_per_node and gpus > site.gpus_per_node:
        yield f"A node of {site.name} has {site.gpus_per_node} GPUs, not {gpus}."
    if queue := site.queues.get(name or ""):
        for unit, asked, limit in (
            ("hours", (request.seconds or 0) / 3600, queue.max_hours),
            ("nodes", nodes, queue.max_nodes),
            ("GPUs", nodes * gpus, queue.max_gpus),
        ):
            if limit and asked > limit:
                yield f"The queue {name} allows {limit:g} {unit}, not {asked:g}."
