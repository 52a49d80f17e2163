"""All decisions about leases. The daemon runs this for everyone, and a lone user for themselves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from outboard.errors import LeaseRefused
from outboard.gpus import survey
from outboard.gpus.records import Machine
from outboard.leases import granting, protocol, views
from outboard.leases.policy import Policy, user_name
from outboard.leases.store import Drained, Lease, Ledger, Store
from outboard.leases.upkeep import Upkeep
from outboard.process.table import Processes
from outboard.units import duration_text, size_text

SAMPLE_SECONDS = 1.0
MAX_SAMPLE_AGE_SECONDS = 5.0  # Nothing is granted on an older one.
MAX_LEASES_OF_A_USER = 256


@dataclass(frozen=True)
class Caller:
    uid: int
    pid: int


@dataclass
class Broker:
    store: Store
    policy: Policy
    read_gpus: Callable[[], Machine] = survey.read
    processes: Processes = field(default_factory=Processes)
    clock: Callable[[], float] = time.monotonic
    wall_clock: Callable[[], float] = time.time

    def restart(self) -> None:
        """Nobody could see a warning, or be seen working, while the daemon was down."""
        with self.store.transaction(is_thorough=True) as ledger:
            for lease in ledger.live:
                lease.idle_at = lease.cpu = lease.read_at = None
                if lease.state == "warned":
                    ledger.move(lease, "active")
                elif lease.state == "granted":
                    lease.due_at = self.clock() + granting.BIND_SECONDS

    def handle(self, caller: Caller, request: protocol.Request) -> protocol.Snapshot:
        sample = (
            self.read_gpus() if self._needs_sample(request) else None
        )  # Slow, so not in a transaction.
        sampled_at, refusal = self.clock(), ""
        with self.store.transaction() as ledger:
            ledger.wall = self.wall_clock()
            self._notice_a_boot(ledger)
            host, now = ledger.host, self.clock()
            if sample and (host.sampled_at is None or sampled_at >= host.sampled_at):
                host.sample, host.sampled_at, host.seen = sample, sampled_at, ledger.wall
            upkeep = Upkeep(ledger, self.policy, self.processes, now, self.wall_clock())
            is_passive = isinstance(request, protocol.Look | protocol.Usage) and not sample
            if not is_passive:
                upkeep.run()
            about = None
            try:
                about = self._perform(caller, request, upkeep)
            except LeaseRefused as error:  # What the upkeep did must still be stored.
                refusal = str(error)
            if not is_passive and (
                sample or now - (host.sampled_at or 0) <= MAX_SAMPLE_AGE_SECONDS
            ):
                granting.grant(ledger, self.policy, now, upkeep.wall)
            if (
                about
                and isinstance(request, protocol.Acquire)
                and about.state == "queued"
                and not request.wait
            ):
                seen = views.snapshot(ledger, caller.uid, now, about)
                refusal = views.no_gpus(seen, about.note, "Add --wait to queue.")
                ledger.move(about, "ended", "no GPUs were available")
            seen = views.snapshot(ledger, caller.uid, now, about, self.policy.is_admin(caller.uid))
            usage = ledger.usage(request.seconds) if isinstance(request, protocol.Usage) else []
        if refusal:
            raise LeaseRefused(refusal)
        quota = self.policy.limits_of(caller.uid).max_gpus
        return msgspec.structs.replace(seen, quota=quota, usage=usage)

    def _needs_sample(self, request: protocol.Request) -> bool:
        if not isinstance(request, protocol.Look):
            return isinstance(request, protocol.Acquire | protocol.Drain)
        with self.store.transaction() as ledger:  # One waiting caller samples for all.
            self._notice_a_boot(ledger)
            host, now = ledger.host, self.clock()
            if is_due := host.sampling_at is None or now - host.sampling_at >= SAMPLE_SECONDS:
                host.sampling_at = now
            return is_due or request.is_fresh

    def _notice_a_boot(self, ledger: Ledger) -> None:
        if ledger.host.boot_id != (boot_id := self.processes.boot_id()):
            ledger.host.boot_id, ledger.host.sample = boot_id, Machine()
            ledger.host.sampled_at = ledger.host.sampling_at = None
            now, ledger.wall = ledger.wall, ledger.host.seen or ledger.wall
            for lease in ledger.live:  # They held nothing while the machine was down.
                ledger.move(lease, "ended", "the machine was restarted")
            ledger.wall = now

    def _perform(self, caller: Caller, request: protocol.Request, upkeep: Upkeep) -> Lease | None:
        ledger = upkeep.ledger
        match request:
            case protocol.Acquire():
                return ledger.by_request(caller.uid, request.request_id) or self._enqueue(
                    caller, request, upkeep
                )
            case protocol.Look():
                return None if request.lease is None else ledger.by_id(request.lease)
            case protocol.Usage():
                return None
            case protocol.Drain():
                self._drain(caller, request, upkeep)
                return None
        lease = ledger.by_id(request.lease)
        if lease is None:
            raise LeaseRefused(
                f"There is no lease {request.lease}.", "`outboard lease list` shows them."
            )
        if lease.uid != caller.uid and not self.policy.is_admin(caller.uid):
            raise LeaseRefused(
                f"Lease {lease.id} is {user_name(lease.uid)}'s.", "Ask them, or an administrator."
            )
        if isinstance(request, protocol.Release):
            upkeep.stop(lease, protocol.Reason.RELEASED, f"released by {user_name(caller.uid)}")
        elif isinstance(request, protocol.Bind):
            self._bind(lease, request, ledger)
        else:
            self._renew(caller, lease, request.seconds, upkeep)
        return lease

    def _length(self, uid: int, seconds: float | None) -> float | None:
        longest = self.policy.limits_of(uid).max_lease
        if seconds and longest and seconds > longest:
            raise LeaseRefused(
                f"The longest lease that you can have is {duration_text(longest)}.",
                "Ask for less with --for.",
            )
        return seconds or (longest and float(longest))

    def _never(self, uid: int, request: protocol.Acquire, machine: Machine) -> str:
        """Say why no wait could help."""
        count, memory = request.count, request.memory_bytes
        shares = [1.0] * len(machine.gpus)
        asked = str(count)
        if request.mig:
            if memory or count > 1:
                return "a lease has one MIG instance, with that one's own memory"
            every = [each for gpu in machine.gpus for each in gpu.instances]
            shares = [each.share for each in every if each.profile == request.mig]
            asked = f"a MIG instance {request.mig}"
        elif memory:
            sizes = map(granting.capacity_of, machine.gpus)
            shares = [memory / size for size in sizes if size >= memory]
            asked = f"{count} with {size_text(memory)}"
        if count > len(shares):
            return f"you ask for {asked}, and this host has {len(shares)}"
        quota = self.policy.limits_of(uid).max_gpus
        is_over = quota is not None and sum(sorted(shares)[:count]) > quota
        return f"you ask for {asked}, and your quota is {quota}" if is_over else ""

    def _enqueue(self, caller: Caller, request: protocol.Acquire, upkeep: Upkeep) -> Lease:
        ledger, count = upkeep.ledger, request.count
        if why := self._never(caller.uid, request, ledger.host.sample):
            seen = views.snapshot(ledger, caller.uid, upkeep.now, None)
            advice = "Ask for less." if ledger.host.sample.gpus else "Run `outboard doctor`."
            raise LeaseRefused(views.no_gpus(seen, why, advice))
        if sum(lease.uid == caller.uid for lease in ledger.live) >= MAX_LEASES_OF_A_USER:
            raise LeaseRefused(
                f"You have {MAX_LEASES_OF_A_USER} leases running or waiting.", "Let some end."
            )
        asker = self.processes.find(caller.pid)
        if asker is None:
            raise LeaseRefused(
                "The daemon cannot see your process.",
                "Ask from the host itself, not from a container. If /proc is mounted with hidepid, "
                "ask the administrator to put that mount's gid= group in the unit's "
                "SupplementaryGroups=.",
            )
        seconds = self._length(caller.uid, request.seconds)
        lease = Lease(
            0,
            caller.uid,
            request.kind,
            request.label,
            count,
            (asker.pid, asker.start),
            upkeep.wall,
            seconds,
            request.preferred,
            waits=request.wait,
            memory_bytes=request.memory_bytes,
            mig=request.mig,
        )
        ledger.add(lease, request.request_id)
        return lease

    def _bind(self, lease: Lease, request: protocol.Bind, ledger: Ledger) -> None:
        process = self.processes.find(request.pid)
        if process is None or process.uid != lease.uid:
            raise LeaseRefused(
                f"Process {request.pid} has ended, or is not {user_name(lease.uid)}'s."
            )
        if lease.state == "granted":
            if process.parent == lease.holder[0] and not request.container:
                lease.starter = lease.holder
            lease.holder, lease.container = (process.pid, process.start), request.container
            ledger.move(lease, "active")
        elif lease.holder != (process.pid, process.start) or lease.state not in (
            "active",
            "warned",
        ):
            raise LeaseRefused(
                f"Lease {lease.id} is {lease.state}: {lease.note}.", "Ask for another."
            )

    def _renew(self, caller: Caller, lease: Lease, seconds: float | None, upkeep: Upkeep) -> None:
        if lease.state not in ("active", "warned"):
            raise LeaseRefused(
                f"Lease {lease.id} is {lease.state}.", "Only one that is running can be renewed."
            )
        seconds = self._length(lease.uid, seconds or lease.seconds)
        longest = self.policy.limits_of(lease.uid).max_lease
        is_wanted = any(
            other.state == "queued" and other.uid != lease.uid for other in upkeep.ledger.live
        )
        is_over = longest and upkeep.now + (seconds or 0) > lease.granted_at + longest
        if is_over and is_wanted and not self.policy.is_admin(caller.uid):
            raise LeaseRefused(
                f"Others are waiting, so a lease may run for {duration_text(longest or 0)} in all.",
                "Renew it for less, or ask an administrator.",
            )
        lease.seconds, lease.expires_at, lease.idle_at = (
            seconds,
            seconds and upkeep.now + seconds,
            None,
        )
        upkeep.run()

    def _drain(self, caller: Caller, request: protocol.Drain, upkeep: Upkeep) -> None:
        if not self.policy.is_admin(caller.uid):
            raise LeaseRefused("Only an administrator can drain a GPU, or resume one.", "Ask one.")
        host = upkeep.ledger.host
        uuids = [
            gpu.uuid
            for gpu in host.sample.gpus
            if gpu.uuid and request.gpu in (None, str(gpu.index), gpu.uuid)
        ]
        uuids += [uuid for uuid in host.drains if request.gpu in (None, uuid)]
        if not uuids:
            raise LeaseRefused(
                f"No GPU {request.gpu or ''} answers here.", "`outboard host status` lists them."
            )
        for uuid in uuids:
            host.drains.pop(uuid, None)
            if request.reason is not None:
                host.drains[uuid] = Drained(
                    request.reason,
                    request.deadline_seconds and upkeep.wall + request.deadline_seconds,
                )
        upkeep.run()
