"""`outboard doctor`: test this machine, or the remote GPU that it uses."""

import itertools
import os
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from outboard import settings
from outboard.cli.output import AsJson, numbered, say, show, show_json
from outboard.cli.ssh_options import (
    Identity,
    RemotePython,
    SshConfig,
    SshOptions,
    SshPort,
    target_of,
)
from outboard.cluster import launchers, launching
from outboard.diagnose.doctor import in_a_job, local, remote, teams
from outboard.diagnose.doctor.checks import Check, verdict_on
from outboard.process.foreground import run_program
from outboard.schedulers import allocations


def doctor(
    host: Annotated[
        str | None,
        typer.Option(metavar="[USER@]HOST", help="Test this SSH host's server and GPUs."),
    ] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Test the nodes of a job together.")
    ] = False,
    node_names: Annotated[
        str | None,
        typer.Option("--hosts", metavar="A,B", help="With --distributed: reach these by ssh."),
    ] = None,
    remote_python: RemotePython = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time limit of each check."),
    ] = None,
    ssh_port: SshPort = None,
    identity: Identity = None,
    ssh_options: SshOptions = None,
    ssh_config: SshConfig = None,
    as_json: AsJson = False,
) -> None:
    """Test the GPU setup, and say what to fix. The exit code is 1 if a check fails."""
    if distributed or node_names is not None:
        if host is not None:
            raise typer.BadParameter(
                "--host is a remote GPU, and --hosts the nodes of a job. Give one."
            )
        how = ssh_port, identity, tuple(ssh_options or ()), timeout
        names = allocations.expand_hosts(node_names or "")
        targets = [
            target_of(name, *how, remote_python=remote_python, ssh_config=ssh_config)
            for name in names
        ]
        if node_names is not None and len(targets) < 2:
            raise typer.BadParameter("--hosts takes two or more, as in node1,node2.")
        checks = teams.over_ssh(targets, timeout, say) if targets else _under_launcher(timeout)
        conclude(checks, "The nodes work together.", as_json)
    theirs: list[Check] = []
    if host is not None:
        target = target_of(
            host,
            ssh_port,
            identity,
            tuple(ssh_options or ()),
            timeout,
            remote_python=remote_python,
            ssh_config=ssh_config,
        )
        theirs = remote.check_host(target, say)
    elif os.environ.get(settings.OPSERVER.name, "").strip():
        theirs = remote.check_configured_server()
    conclude(
        itertools.chain(local.check_machine(not theirs, timeout), theirs),
        f"{'The remote' if theirs else 'A'} GPU is ready for use.",
        as_json,
    )


def _under_launcher(seconds: float | None) -> list[Check]:
    """Only rank 0 returns. Outside a launcher, this starts one."""
    place = launchers.find_place(os.environ)
    if place.size == 1:
        if (
            place.launcher is not launchers.ALONE
            or len(allocations.find_allocation(os.environ).hosts) < 2
        ):
            raise typer.BadParameter(
                "run --distributed in a job of several nodes, under your launcher, or with --hosts "
                "A,B."
            )
        again = [sys.executable, "-m", "outboard", *sys.argv[1:]]
        planned = launching.plan(again, None, None, os.environ)
        raise typer.Exit(run_program(planned.command, planned.variables, say))
    checks = in_a_job.check_together(place, seconds)
    if checks is None:
        raise typer.Exit(0)
    return checks


def doctor_node(number: int, seconds: float) -> None:
    """Be one node of `outboard doctor --hosts`."""
    teams.serve_as_node(number, seconds or None)


def conclude(checks: Iterable[Check], if_fine: str, as_json: bool) -> None:
    done = []
    for check in checks:
        done.append(check)
        if not as_json:
            cause = f" ({check.cause})" if check.cause else ""
            advice = f"\n{'':9}{check.remedies[0]}" if check.status == "warning" else ""
            status = check.status.upper() if check.status == "failed" else check.status
            first, *more = check.detail.split("\n")
            rest = "".join(f"\n{'':9}{line}" for line in more)
            show(f"{status:9}{check.name}: {first}{cause}{rest}{advice}")
    verdict = verdict_on(done, if_fine)
    if as_json:
        show_json(verdict)
    else:
        named = f"{verdict.cause}: " if verdict.cause else ""
        show("\n".join([*numbered(verdict.remedies), "", f"Verdict: {named}{verdict.verdict}"]))
    raise typer.Exit(0 if verdict.ok else 1)
