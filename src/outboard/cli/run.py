"""`outboard run`: run a program with a remote GPU, here or on its host."""

import os
from typing import Annotated, NoReturn

import typer

from outboard import settings
from outboard.cli.job_options import (
    Account,
    Cpus,
    Directives,
    GpuType,
    Modules,
    Nodes,
    Qos,
    QueueName,
    Ram,
    Requeue,
    SiteName,
    Time,
)
from outboard.cli.output import as_usage_error, say, show
from outboard.cli.programs import Program, command_for
from outboard.cli.server_options import DEVICE_HELP, Devices, Imports, check_device
from outboard.cli.ssh_options import (
    Identity,
    IndexUrl,
    RemotePort,
    RemotePython,
    SshConfig,
    SshOptions,
    SshPort,
    Timeout,
    target_of,
)
from outboard.remote.target import Target
from outboard.runs import servers, starting
from outboard.runs.task import Batch, Ending, Gpus, Here, OnHost, Place, Task
from outboard.units import parse_duration, parse_size
from outboard.wire.plans import MAX_DEVICES


def run(
    program: Program,
    host: Annotated[
        str | None,
        typer.Option(metavar="[USER@]HOST", help="Use this SSH host, and deploy there if need be."),
    ] = None,
    on_host: Annotated[
        bool, typer.Option("--on-host", help="Send the project, and run all of it on the host.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="With --on-host: print the run's name, and return.")
    ] = False,
    includes: Annotated[
        list[str] | None,
        typer.Option(
            "--include", metavar="PATH", help="With --on-host: send this, though ignored."
        ),
    ] = None,
    variable_names: Annotated[
        list[str] | None,
        typer.Option("--env", metavar="NAME[=VALUE]", help="Give the program this variable."),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="With --on-host: start without earlier runs' files.")
    ] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Start a private server on this machine.")
    ] = False,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use a server that is running.")
    ] = None,
    device: Annotated[str | None, typer.Option(callback=check_device, help=DEVICE_HELP)] = None,
    devices: Devices = None,
    imports: Imports = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_DEVICES, help="How many GPUs the program sees as cuda.  [default: 1]"
        ),
    ] = None,
    no_cuda_alias: Annotated[
        bool, typer.Option("--no-cuda-alias", help="Leave cuda as this machine's own.")
    ] = False,
    shim: Annotated[
        bool,
        typer.Option(
            "--shim",
            help="For a program with CUDA code of its own: stand in for NVIDIA's libraries.",
        ),
    ] = False,
    stats: Annotated[
        bool, typer.Option("--stats", help="Say at the end where the time went.")
    ] = False,
    lazy_reads: Annotated[
        bool, typer.Option("--lazy-reads", help="Let .item() wait only when its value is needed.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="With --host: queue for a lease, if no GPU is free.")
    ] = False,
    gpu_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="With --host: lease this much of a GPU, such as 10G."),
    ] = None,
    mig: Annotated[
        str | None, typer.Option(metavar="PROFILE", help="With --host: lease one MIG instance.")
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="slurm|pbs", help="With --host: get the GPUs by a batch job there."),
    ] = None,
    site_name: SiteName = None,
    nodes: Nodes = None,
    time: Time = None,
    account: Account = None,
    queue_name: QueueName = None,
    ram: Ram = None,
    cpus: Cpus = None,
    gpu_type: GpuType = None,
    qos: Qos = None,
    requeue: Requeue = None,
    directives: Directives = None,
    modules: Modules = None,
    ssh_port: SshPort = None,
    identity: Identity = None,
    ssh_options: SshOptions = None,
    ssh_config: SshConfig = None,
    remote_port: RemotePort = None,
    remote_python: RemotePython = None,
    index_url: IndexUrl = None,
    timeout: Timeout = None,
) -> None:
    """Run a program whose cuda and rgpu devices are a server's GPU, or run it on that host."""
    if local + (server is not None) + (host is not None) not in (1, 1 - shim):
        raise typer.BadParameter(
            "give one of --host HOST, --local or --server HOST:PORT, before the script."
        )
    for_ssh = (
        ssh_port,
        identity,
        ssh_options or None,
        ssh_config,
        remote_port,
        remote_python,
        index_url,
        timeout,
        wait or None,
        gpu_memory,
        mig,
    )
    scheduler = scheduler and scheduler.strip().lower()
    for_job = (site_name, nodes, time, account, queue_name, ram, cpus, gpu_type, qos, requeue)
    mistakes = {
        "--scheduler is slurm or pbs.": scheduler not in (None, "slurm", "pbs"),
        "--scheduler goes with --host, and not with --shim, --remote-port or a lease.": scheduler
        and (host is None or shim or wait or gpu_memory or mig or remote_port is not None),
        "a job's options go with --scheduler slurm or pbs, which submits it.": not scheduler
        and (directives or modules or any(each is not None for each in for_job)),
        "several nodes go with --on-host: a device is on one.": (nodes or 1) > 1 and not on_host,
        "--shim offers the server's own GPUs, with no --device, --devices or --import.": shim
        and host is None
        and (device or devices or imports),
        "--lazy-reads is for PyTorch's .item(), and does nothing under --shim.": shim
        and lazy_reads,
        "--device goes with --host or --local: a running server has its device.": device
        and server is not None,
        "--on-host goes with --host.": on_host and host is None,
        "--detach, --include and --fresh go with --on-host.": (detach or includes or fresh)
        and not on_host,
        "--devices goes with --local or --on-host, or to `outboard serve`.": devices
        and not (local or on_host),
        "--import goes with --host or --local, or to `outboard serve`.": imports
        and (server is not None or shim),
        "the options for SSH and deploying go with --host.": host is None
        and any(v is not None for v in for_ssh),
        "--gpus sets what cuda shows, and --no-cuda-alias turns that off.": gpus
        and no_cuda_alias
        and host is None,
    }
    for mistake, is_made in mistakes.items():
        if is_made:
            raise typer.BadParameter(mistake)
    if not (on_host and os.path.isabs(program[0])):  # That means the host's own file.
        command_for(program)
    variables = dict(map(_variable, variable_names or ()))
    variables |= {settings.STATS.name: "1"} if stats else {}
    variables |= {settings.LAZY_READS.name: "1"} if lazy_reads else {}
    place: Place = Here(shim)
    if on_host:  # cuda is real there, and needs neither the alias nor the shim.
        place = OnHost(tuple(includes or ()), detach, fresh)
    else:
        variables |= servers.alias_variables(0 if no_cuda_alias or shim else gpus or 1)
        variables |= _shims_variables() if shim else {}
    source: Target | str | None = None
    if host is not None:
        how = ssh_port, identity, tuple(ssh_options or ()), timeout, device, remote_port
        named = {"ssh_config": ssh_config, "imports": tuple(imports or ())}
        if gpu_memory or mig:
            from outboard.cli.lease import part_of

            part_of(gpu_memory, mig)
            named |= {"gpu_memory": gpu_memory or "", "mig": mig or ""}
        source = target_of(host, *how, remote_python, index_url, gpus=gpus or 1, wait=wait, **named)
    elif not local:
        with as_usage_error():
            source = servers.address_of(server, Here(shim))
    batch = None
    if scheduler:
        from outboard.schedulers.request import Request

        with as_usage_error():
            seconds, ram_bytes = parse_duration(time or "1h"), parse_size(ram) if ram else None
        request = Request(
            *(nodes, gpus or 1, seconds, account, queue_name, ram_bytes, cpus, gpu_type, qos),
            requeues=requeue or 0,
            directives=tuple(directives or ()),
        )
        batch = Batch(scheduler, request, site_name, tuple(modules or ()))
    chosen = Gpus(source, gpus, device, devices, tuple(imports or ()), batch)
    finish(starting.run(Task(program, variables), chosen, place, say))


def _shims_variables() -> dict[str, str]:
    from outboard.shim import build  # Every other run starts sooner without it.

    return build.variables_for(build.build(say))


def _variable(given: str) -> tuple[str, str]:
    name, has_value, value = given.partition("=")
    if not name or not (has_value or name in os.environ):
        raise typer.BadParameter(f"--env {name[:80]}: no variable of that name is set here.")
    return name, value if has_value else os.environ[name]


def finish(ending: Ending) -> NoReturn:
    if ending.verdict:
        from outboard.cli.explain import render

        say(f"The program failed, with exit code {ending.exit_code}.\n{render(ending.verdict)}")
    if ending.detached:
        show(ending.detached)
    raise typer.Exit(ending.exit_code)
