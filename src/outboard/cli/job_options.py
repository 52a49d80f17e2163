"""The options that describe a batch job, for `job new`, `launch` and `run`."""

from typing import Annotated

import typer

MAX_NODES = 1 << 20
SiteName = Annotated[
    str | None,
    typer.Option(
        "--site", metavar="NAME", help="derecho, pbs, slurm, one of yours, or a .toml file."
    ),
]
Nodes = Annotated[int | None, typer.Option(min=1, max=MAX_NODES, help="How many nodes.")]
GpusPerNode = Annotated[
    int | None, typer.Option(min=1, max=1024, help="How many GPUs, and so ranks, on each node.")
]
Time = Annotated[
    str | None,
    typer.Option(metavar="LENGTH", help="The job's limit, such as 90m or 04:00:00.  [default: 1h]"),
]
Account = Annotated[str | None, typer.Option(metavar="NAME", help="The project to charge.")]
QueueName = Annotated[
    str | None, typer.Option("--queue", metavar="NAME", help="The queue, or partition.")
]
Ram = Annotated[str | None, typer.Option(metavar="SIZE", help="Memory on each node, such as 64G.")]
Cpus = Annotated[
    int | None,
    typer.Option(min=1, max=4096, help="Cores for each GPU, in place of its share of the node's."),
]
GpuType = Annotated[
    str | None, typer.Option(metavar="NAME", help="As the site names it, such as a100.")
]
Qos = Annotated[str | None, typer.Option(metavar="NAME", help="Slurm's quality of service.")]
Requeue = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=1000,
        metavar="N",
        help="Near the time limit, send each rank SIGUSR1 and queue the job again, up to N times.",
    ),
]
Directives = Annotated[
    list[str] | None,
    typer.Option(
        "--directive",
        metavar="TEXT",
        help="Add this line to the job's options. Repeat it for more.",
    ),
]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", metavar="NAME", help="Load this in the job. Repeat it for more."),
]
