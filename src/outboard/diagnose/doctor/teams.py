"""How the nodes of a distributed check talk: through the job's store, or through ssh."""

import contextlib
import datetime
import itertools
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

import msgspec

from outboard.diagnose.doctor.checks import Check, failed
from outboard.diagnose.doctor.nodes import Team, check_nodes
from outboard.explain.explanations import explain_text
from outboard.remote.ssh import Ssh
from outboard.remote.ssh_errors import SshErrors
from outboard.remote.target import Say, Target

MAX_LINE_BYTES = 16 << 20
STAGE_SECONDS = 1200  # Longer than the time limits of any one stage's checks together.
_ONLY_A_COMMAND = ("ClearAllForwardings=yes", "ServerAliveInterval=15")
_SHARE, _DONE = b"@outboard-share@", b"@outboard-done@"


def over_store(store: Any, rank: int, size: int, leads_a_node: bool, met_at: str) -> Team | None:
    """One rank speaks for each node, or two for a single node. The others get None."""
    store.set_timeout(datetime.timedelta(seconds=STAGE_SECONDS))
    store.set(f"leads/{rank}", str(int(leads_a_node)))
    flags = store.multi_get([f"leads/{other}" for other in range(size)])
    members = [other for other, flag in enumerate(flags) if flag == b"1"]
    members, rounds = members if len(members) > 1 else [0, 1], itertools.count()

    def exchange(data: bytes) -> list[bytes]:
        number = next(rounds)
        store.set(f"shared/{number}/{rank}", data)
        return list(store.multi_get([f"shared/{number}/{other}" for other in members]))

    return Team(members.index(rank), exchange, met_at) if rank in members else None


def serve_as_node(me: int, seconds: float | None) -> None:
    """The far end of `over_ssh`."""

    def exchange(data: bytes) -> list[bytes]:
        _write(sys.stdout.buffer, _SHARE + data)
        line = sys.stdin.buffer.readline(MAX_LINE_BYTES)
        return line.rstrip(b"\n").split(b"\t") if line else sys.exit(1)

    _write(
        sys.stdout.buffer,
        _DONE + msgspec.json.encode(list(check_nodes(Team(me, exchange), seconds))),
    )


def _write(stream: IO[bytes], line: bytes) -> None:
    stream.write(line + b"\n")
    stream.flush()


def over_ssh(targets: Sequence[Target], seconds: float | None, say: Say) -> list[Check]:
    """This needs no port but ssh's, so it can report on any other."""
    with contextlib.ExitStack() as stack:
        started = []
        for number, target in enumerate(targets):
            there = [
                target.remote_python or sys.executable,
                "-P",
                "-m",
                "outboard",
                "doctor-node",
                str(number),
                str(seconds or 0),
            ]
            errors = stack.enter_context(tempfile.TemporaryFile())
            ssh = subprocess.Popen(
                [*Ssh.of(target).command(*_ONLY_A_COMMAND), shlex.join(there)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            stack.callback(_pass_on_warnings, target, errors, say)
            stack.callback(ssh.wait)
            stack.callback(ssh.terminate)
            started.append((target, ssh, errors))
        while True:
            heard = []
            for target, ssh, errors in started:
                assert ssh.stdout
                lines = iter(lambda ssh=ssh: ssh.stdout.readline(MAX_LINE_BYTES), b"")  # type: ignore[misc]
                line = next((line for line in lines if _SHARE in line or _DONE in line), None)
                if line is None:
                    ssh.wait()
                    return [_lost(target, errors)]
                if _DONE in line:
                    return msgspec.json.decode(line.partition(_DONE)[2], type=list[Check])
                heard.append(line.partition(_SHARE)[2].strip())
            for _, ssh, _ in started:
                assert ssh.stdin
                with contextlib.suppress(OSError):
                    _write(ssh.stdin, b"\t".join(heard))


def _pass_on_warnings(target: Target, errors: IO[bytes], say: Say) -> None:
    ssh_errors = SshErrors(target.host, say)
    errors.seek(0)
    ssh_errors.feed(errors.read(MAX_LINE_BYTES))
    ssh_errors.pass_on_warnings()


def _lost(target: Target, errors: IO[bytes]) -> Check:
    errors.seek(0)
    said = errors.read(MAX_LINE_BYTES).decode(errors="replace").strip()
    cause = explain_text(said).cause or (
        "wrong-python-env" if "python" in said.lower() else "nccl-connect-failed"
    )
    remedy = (
        f"Check that `ssh {target.host}` works, and name its Python that has outboard with "
        "--remote-python."
    )
    return failed(
        f"ssh to {target.host}",
        cause,
        f"The check did not run on {target.host}: {said[-300:]}",
        remedy,
    )
