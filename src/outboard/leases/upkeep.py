"""Follow each lease's processes and timers: warn, stop and end.

Only processes of a lease, with its user's id, are ever signalled.
"""

import functools
import signal
from dataclasses import dataclass

from outboard.leases.policy import Policy
from outboard.leases.store import Lease, Ledger
from outboard.process.table import Process, Processes, family
from outboard.units import duration_text

KILL_SECONDS = 60
IDLE_GPU_PERCENT, IDLE_CORE_SHARE = 5, 0.02
_CPU_SECONDS = 2  # The kernel counts too coarsely for less.


@dataclass
class Upkeep:
    ledger: Ledger
    policy: Policy
    processes: Processes
    now: float
    wall: float
    _has_freed: bool = False

    @functools.cached_property
    def _every(self) -> list[Process]:
        return self.processes.every()

    def run(self) -> None:
        for lease in self.ledger.live:
            if lease.state in ("queued", "granted"):
                if not self._is_alive(lease.holder):
                    self.ledger.move(lease, "ended", "the process that asked for it has gone")
                # Moving a workspace to a new container can take minutes.
                elif (
                    lease.kind != "workspace"
                    and lease.due_at is not None
                    and self.now >= lease.due_at
                ):
                    self.ledger.move(lease, "ended", "nothing was started on it")
                continue
            members = self._members(lease)
            if lease.state == "stopping":
                self._finish(lease, members)
            elif not self._is_alive(lease.holder):
                self.stop(lease, "its program ended")
            else:
                self._note_idleness(lease, members)
                self._mind_timers(lease)

    def stop(self, lease: Lease, why: str) -> None:
        if lease.state in ("queued", "granted"):
            self.ledger.move(lease, "ended", why)
        elif lease.state in ("active", "warned"):
            self.ledger.move(lease, "stopping", why, self.now + KILL_SECONDS)
            members = self._members(lease)
            for member in members:  # A workspace's first process passes it on.
                if not lease.container or member.pid == lease.holder[0]:
                    self.processes.send(member, signal.SIGTERM)
            self._finish(lease, members)

    def _finish(self, lease: Lease, members: list[Process]) -> None:
        if not members:
            self._has_freed = True
            self.ledger.move(lease, "ended", lease.note)
        elif self.now >= (lease.due_at or 0):
            for member in members:
                self.processes.send(member, signal.SIGKILL)

    def _is_alive(self, identity: tuple[int, int]) -> bool:
        found = self.processes.find(identity[0])
        return bool(found and found.start == identity[1])

    def _members(self, lease: Lease) -> list[Process]:
        known, own = {lease.holder, *lease.members}, [p for p in self._every if p.uid == lease.uid]
        roots = [
            process
            for process in own
            if (process.pid, process.start) in known
            or (lease.container and self.processes.is_in(process, lease.container))
        ]
        members = [process for process in family(roots, self._every) if process.uid == lease.uid]
        lease.members = tuple(sorted((member.pid, member.start) for member in members))
        return members

    def _note_idleness(self, lease: Lease, members: list[Process]) -> None:
        used, is_busy = sum(member.cpu_seconds for member in members), lease.cpu is None
        if lease.cpu and self.now - lease.cpu[0] >= _CPU_SECONDS:
            is_busy = abs(used - lease.cpu[1]) >= IDLE_CORE_SHARE * (self.now - lease.cpu[0])
        if not lease.cpu or self.now - lease.cpu[0] >= _CPU_SECONDS:
            lease.cpu = self.now, used
        readings = {gpu.uuid: gpu.utilization for gpu in self.ledger.host.sample.gpus}
        # A missing reading counts as busy.
        if is_busy or any(
            (percent := readings.get(uuid)) is None or percent >= IDLE_GPU_PERCENT
            for uuid in lease.gpus
        ):
            lease.idle_at = None
        elif lease.idle_at is None:
            lease.idle_at = self.now

    def _threats(self, lease: Lease) -> list[tuple[float, float, str]]:
        """Return each reason to stop it: when, after how long a warning, and in words."""
        policy, found = self.policy, list[tuple[float, float, str]]()
        if lease.expires_at is not None:
            found.append(
                (lease.expires_at, min(policy.warning, (lease.seconds or 0) / 2), "its time is up")
            )
        for drain in filter(None, map(self.ledger.host.drains.get, lease.gpus)):
            if drain.deadline is not None:
                found.append(
                    (
                        self.now + drain.deadline - self.wall,
                        policy.warning,
                        f"of maintenance: {drain.reason}",
                    )
                )
        is_wanted = any(other.state == "queued" for other in self.ledger.live)
        if lease.idle_at is not None and (
            policy.reclaim_idle == "always" or (policy.reclaim_idle == "when-wanted" and is_wanted)
        ):
            found.append(
                (lease.idle_at + policy.idle_limit + policy.warning, policy.warning, "it is idle")
            )
        return sorted(threat for threat in found if self.now >= threat[0] - threat[1])

    def _mind_timers(self, lease: Lease) -> None:
        threats = self._threats(lease)
        if lease.state == "warned" and lease.warned_of not in (why for _, _, why in threats):
            self.ledger.move(lease, "active")
        if not threats:
            return
        due, why = min((max(at, self.now + grace), why) for at, grace, why in threats)
        if lease.state == "active" or due < (lease.due_at or 0) - 1:
            lease.warned_of = why
            self.ledger.move(
                lease, "warned", f"it ends in {duration_text(due - self.now)}, because {why}", due
            )
        elif self.now >= (lease.due_at or 0):
            # Idle leases go one at a time, as one may be all that the queue needs.
            is_making_room = self._has_freed or any(
                other.state == "stopping" and (other.due_at or 0) > self.now
                for other in self.ledger.live
            )
            if lease.warned_of != "it is idle" or not is_making_room:
                self.stop(lease, f"because {lease.warned_of}")
