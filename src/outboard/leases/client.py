"""Ask the daemon if this host has one, and else a broker of the user's own."""

import contextlib
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from outboard import private, settings
from outboard.errors import BadSetting, HostUnavailable, LeaseRefused
from outboard.gpus import allocation, survey
from outboard.gpus.records import Machine
from outboard.leases import policy, protocol
from outboard.leases.broker import Broker, Caller
from outboard.leases.daemon import receive
from outboard.leases.protocol import LeaseView, Reason, Snapshot
from outboard.leases.store import Store
from outboard.leases.upkeep import KILL_SECONDS
from outboard.units import parse_size

RETRY_SECONDS = 5  # For a daemon that is restarting.
REPLY_SECONDS = 60
POLL_SECONDS = 0.5
Say = Callable[[str], None]


def own_database() -> Path:
    """Hosts may share a home folder."""
    return settings.data_folder() / f"leases-{os.uname().nodename}.db"


def _own_gpus() -> Machine:
    machine = survey.read()
    allowed = allocation.allocated(machine.gpus, os.environ)
    outside = "no-visible-gpu", "not allocated to this job"
    return msgspec.structs.replace(
        machine, gpus=tuple(g if g in allowed else g.with_problem(*outside) for g in machine.gpus)
    )


def ask(request: protocol.Request) -> Snapshot:
    config = settings.HOST_CONFIG.read()
    if config == settings.HOST_CONFIG.default and not os.path.lexists(config):
        # Once the database exists, every `run --host` takes a lease. Looking must not cause that.
        may_create = isinstance(request, protocol.Acquire) or (
            isinstance(request, protocol.Drain) and request.reason is not None
        )
        if may_create or own_database().exists():
            with contextlib.suppress(OSError):  # The store says what is wrong with the folder.
                private.make_folder(own_database().parent)
        broker = Broker(Store(own_database(), may_create), policy.ALONE, _own_gpus)
        return broker.handle(Caller(os.getuid(), os.getpid()), request)
    path, deadline = policy.socket_of(config), math.inf
    envelope = protocol.Envelope(protocol.VERSION, msgspec.Raw(msgspec.json.encode(request)))
    while True:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(REPLY_SECONDS)
                connection.connect(path)
                connection.sendall(msgspec.json.encode(envelope))
                connection.shutdown(socket.SHUT_WR)
                reply = msgspec.json.decode(
                    receive(connection, protocol.MAX_REPLY_BYTES, REPLY_SECONDS),
                    type=protocol.Reply,
                )
            break
        except (OSError, msgspec.DecodeError) as error:
            # From the first failure: a busy daemon may have held the request until it died.
            deadline = min(deadline, time.monotonic() + RETRY_SECONDS)
            # To carry on alone would hand out a GPU twice.
            if time.monotonic() > deadline or isinstance(error, TimeoutError):
                raise HostUnavailable(
                    f"The lease daemon does not answer at {path}: {error}.",
                    "Ask the administrator to start it: `systemctl start outboard-host`.",
                ) from None
            time.sleep(0.2)
    if reply.snapshot is None and re.search(
        "unknown field|Invalid value '\\w+' - at `\\$.type", reply.refusal
    ):
        raise LeaseRefused(
            "This host's lease daemon is of an earlier release, which cannot do that.",
            "Ask the administrator to upgrade outboard there, and restart the daemon.",
        )
    if reply.snapshot is None:
        raise LeaseRefused(reply.refusal)
    return reply.snapshot


def release(number: int) -> bool:
    """End a lease, and wait for its processes. Return False if they outlive even SIGKILL."""
    deadline = time.monotonic() + KILL_SECONDS + 10
    while (lease := ask(protocol.Release(number)).lease) and lease.state != "ended":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def warn_of(seen: Snapshot, say: Say) -> None:
    for lease in seen.leases:
        if lease.is_mine and lease.state == "warned":
            say(warning_of(lease))


def warning_of(lease: LeaseView) -> str:
    may_renew = lease.reason not in (Reason.MAINTENANCE, Reason.MEMORY)
    renewing = f" To keep it: outboard lease renew {lease.id}" if may_renew else ""
    return f"Warning for lease {lease.id}: {lease.note}.{renewing}"


def part_of(memory: str | None, mig: str | None) -> dict[str, Any]:
    """Return the fields of a request for a part of a GPU, from a user's words."""
    if memory and mig:
        raise BadSetting("A MIG instance has its own memory.", "Give --gpu-memory or --mig.")
    if memory and not 0 < parse_size(memory) <= 1 << 50:
        raise BadSetting(f"--gpu-memory is {memory[:40]}.", "Give a size such as 10G.")
    return {
        "memory_bytes": parse_size(memory) if memory else None,
        "mig": (mig or "").strip().lower()[:200],
    }


@contextlib.contextmanager
def leasing(count: int, say: Say, keep: bool = False, **how: Any) -> Iterator[LeaseView]:
    """Yield a lease that is granted, for the caller to bind. With `keep` it outlives a success."""
    how["label"] = how.get("label", "").encode(errors="replace").decode()[:200]
    seen = ask(protocol.Acquire(secrets.token_hex(16), count, **how))
    assert seen.lease
    try:
        warn_of(seen, say)
        yield _await_grant(seen, say)
    except BaseException:
        keep = False
        raise
    finally:
        if not keep:
            with contextlib.suppress(
                HostUnavailable
            ):  # The daemon sees for itself that we are gone.
                ask(protocol.Release(seen.lease.id))


def _await_grant(seen: Snapshot, say: Say) -> LeaseView:
    said, is_daemon_gone = "", False
    while seen.lease and seen.lease.state == "queued":
        lease = seen.lease
        drains = "".join(
            f" GPU {gpu.index} is {gpu.reason}." for gpu in seen.gpus if gpu.state == "drained"
        )
        news = (
            f"Waiting for {lease.count} GPU(s), at place {lease.place} in the queue: "
            f"{lease.note}.{drains}"
        )
        try:
            if news != said and not is_daemon_gone:
                say(news)
            time.sleep(POLL_SECONDS)
            seen, said, is_daemon_gone = ask(protocol.Look(lease.id)), news, False
        except HostUnavailable as error:
            if not is_daemon_gone:
                say(f"{error} Your place in the queue is kept.")
            is_daemon_gone = True
    if not seen.lease or seen.lease.state != "granted":
        raise LeaseRefused(
            f"The lease has ended: {seen.lease.note if seen.lease else 'it is unknown'}.",
            "Ask again.",
        )
    return seen.lease


@contextlib.contextmanager
def watching(lease: LeaseView, say: Say) -> Iterator[Callable[[], None]]:
    """Yield a function that starts passing on the lease's warnings, and keeping its time."""
    is_over, said = threading.Event(), [""]

    def look() -> None:
        with contextlib.suppress(HostUnavailable, LeaseRefused):
            if (now := ask(protocol.Look(lease.id)).lease) and now.note != said[-1]:
                said.append(now.note)
                if now.state == "warned":
                    say(warning_of(now))
                elif now.state in ("stopping", "ended") and now.reason != Reason.FINISHED:
                    say(f"Lease {now.id} is over: {now.note}.")

    def keep_looking() -> None:
        while not is_over.wait(2 * POLL_SECONDS):
            look()

    try:
        yield threading.Thread(target=keep_looking, daemon=True).start
    finally:
        is_over.set()
        look()
