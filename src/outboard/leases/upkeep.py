"""Follow each lease's processes and timers: warn, stop and end.

Only processes of a lease, with its user's id, are ever signalled.
"""

import functools
import signal
from dataclasses import dataclass
from typing import NamedTuple

from outboard.leases.policy import Policy
from outboard.leases.protocol import Reason
from outboard.leases.store import Lease, Ledger
from outboard.process.table import Process, Processes, family
from outboard.units import duration_text

KILL_SECONDS = 60
IDLE_GPU_PERCENT, IDLE_CORE_SHARE = 5, 0.02
_CPU_SECONDS = 2  # The kernel counts too coarsely for less.


class _Deadline(NamedTuple):
    at: float
    warning_seconds: float
    reason: Reason
    words: str  # The end of a sentence, after "because".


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
                self.stop(lease, Reason.FINISHED, "its program ended")
            else:
                self._note_idleness(lease, members)
                self._check_deadlines(lease)

    def stop(self, lease: Lease, reason: Reason, note: str) -> None:
        if lease.state in ("queued", "granted"):
            self.ledger.move(lease, "ended", note, reason=reason)
        elif lease.state in ("active", "warned"):
            self.ledger.move(lease, "stopping", note, self.now + KILL_SECONDS, reason)
            members = self._members(lease)
            for member in members:  # A workspace's first process passes it on.
                if not lease.container or member.pid == lease.holder[0]:
                    self.processes.send(member, signal.SIGTERM)
            self._finish(lease, members)

    def _finish(self, lease: Lease, members: list[Process]) -> None:
        if not members:
            self._has_freed = True
            self.ledger.move(lease, "ended", lease.note, reason=lease.reason)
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

    def _deadlines(self, lease: Lease) -> list[_Deadline]:
        """Return the lease's deadlines that are near enough for a warning."""
        policy, found = self.policy, []
        if lease.expires_at is not None:
            warning = min(policy.warning, (lease.seconds or 0) / 2)
            found.append(_Deadline(lease.expires_at, warning, Reason.EXPIRED, "its time is up"))
        for drain in filter(None, map(self.ledger.host.drains.get, lease.gpus)):
            if drain.deadline is not None:
                at, words = self.now + drain.deadline - self.wall, f"of maintenance: {drain.reason}"
                found.append(_Deadline(at, policy.warning, Reason.MAINTENANCE, words))
        is_wanted = any(other.state == "queued" for other in self.ledger.live)
        if lease.idle_at is not None and (
            policy.reclaim_idle == "always" or (policy.reclaim_idle == "when-wanted" and is_wanted)
        ):
            at = lease.idle_at + policy.idle_limit + policy.warning
            found.append(_Deadline(at, policy.warning, Reason.IDLE, "it is idle"))
        return [each for each in found if self.now >= each.at - each.warning_seconds]

    def _check_deadlines(self, lease: Lease) -> None:
        deadlines, due_at = self._deadlines(lease), lease.due_at or 0
        warned_of = next(
            (d for d in deadlines if d.reason == lease.reason and d.at <= due_at + 1), None
        )
        if lease.state == "warned" and not warned_of:  # The deadline was lifted, or put off.
            self.ledger.move(lease, "active")
        if not deadlines:
            return
        due, first = min((max(d.at, self.now + d.warning_seconds), d) for d in deadlines)
        if not warned_of or due < due_at - 1:
            note = f"it ends in {duration_text(due - self.now)}, because {first.words}"
            self.ledger.move(lease, "warned", note, due, first.reason)
        elif self.now >= due_at:
            # Idle leases go one at a time, as one may be all that the queue needs.
            is_making_room = self._has_freed or any(
                other.state == "stopping" and (other.due_at or 0) > self.now
                for other in self.ledger.live
            )
            if warned_of.reason != Reason.IDLE or not is_making_room:
                self.stop(lease, warned_of.reason, f"because {warned_of.words}")
