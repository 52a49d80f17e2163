"""Follow each lease's processes and timers: warn, stop and end.

Only processes of a lease, with its user's id, are ever signalled.
"""

import functools
import signal
from dataclasses import dataclass
from typing import NamedTuple

from outboard.leases import idleness
from outboard.leases.policy import Policy
from outboard.leases.protocol import Reason
from outboard.leases.store import Lease, Ledger
from outboard.process.table import Process, Processes, family
from outboard.units import duration_text, size_text

KILL_SECONDS = 60
IDLE_CORE_SHARE = 0.02
_MAX_GAP_SECONDS = 10  # Use between two readings that lie further apart is not known.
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
        running = []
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
                self._note_cpu(lease, members)
                running.append(lease)
        for lease in running:  # What one of them does can explain another's GPU.
            self._note_use(lease)
        for lease in running:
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
        starter = lease.starter[0] if lease.starter and self._is_alive(lease.starter) else None
        roots = [
            process
            for process in own
            if (process.pid, process.start) in known
            or (process.parent == starter and (process.start, process.pid) > lease.holder[::-1])
            or (lease.container and self.processes.is_in(process, lease.container))
        ]
        members = [process for process in family(roots, self._every) if process.uid == lease.uid]
        lease.members = tuple(sorted((member.pid, member.start) for member in members))
        return members

    def _note_cpu(self, lease: Lease, members: list[Process]) -> None:
        used = sum(member.cpu_seconds for member in members)
        if lease.cpu is None:
            lease.cpu, lease.is_computing = (self.now, used), True
        elif (seconds := self.now - lease.cpu[0]) >= _CPU_SECONDS:
            lease.is_computing = abs(used - lease.cpu[1]) >= IDLE_CORE_SHARE * seconds
            lease.cpu = self.now, used

    def _note_use(self, lease: Lease) -> None:
        gpus = [gpu for gpu in self.ledger.host.sample.gpus if gpu.uuid in lease.cards]
        readings = [idleness.utilization(lease, gpu, self.ledger) for gpu in gpus]
        known = [percent for percent in readings if percent is not None]
        is_known, seconds = (
            len(known) == lease.count,
            self.now - (lease.read_at or lease.granted_at),
        )
        if is_known and 0 < seconds <= _MAX_GAP_SECONDS:
            # A share that keeps its part of the GPU busy is in full use.
            self.ledger.note_use(lease, seconds, min(sum(known) / 100 / lease.share, 1))
        lease.read_at = self.now
        # A missing reading counts as busy.
        if lease.is_computing or not is_known or max(known) >= idleness.IDLE_GPU_PERCENT:
            lease.idle_at = None
        elif lease.idle_at is None:
            lease.idle_at = self.now
        if lease.memory_bytes:
            pids = {pid for pid, _ in lease.members}
            lease.used_bytes = {
                gpu.uuid or "": sum(h.used_bytes or 0 for h in gpu.holders if h.pid in pids)
                for gpu in gpus
            }

    def _excess(self, lease: Lease) -> str:
        """Only what its own processes hold counts."""
        used = max(lease.used_bytes.values(), default=0)
        if not lease.memory_bytes or used <= lease.memory_bytes:
            return ""
        return f"it uses {size_text(used)} of a GPU, and has {size_text(lease.memory_bytes)}"

    def _is_wanted(self, lease: Lease, is_due: bool) -> bool:
        """One is ended only if the others that the waiter needs have had their grace too."""
        others = [
            each
            for each in self.ledger.live
            if each.state in ("active", "warned")
            and each.idle_at is not None
            and self.now >= each.idle_at + self.policy.idle_limit
            and (not is_due or (each.reason == Reason.IDLE and self.now >= (each.due_at or 0)))
        ]
        return idleness.helps(lease, others, self.ledger, self.policy)

    def _deadlines(self, lease: Lease) -> list[_Deadline]:
        """Return the lease's deadlines that are near enough for a warning."""
        policy, found = self.policy, []
        if lease.expires_at is not None:
            warning = min(policy.warning, (lease.seconds or 0) / 2)
            found.append(_Deadline(lease.expires_at, warning, Reason.EXPIRED, "its time is up"))
        for drain in filter(None, map(self.ledger.host.drains.get, lease.cards)):
            if drain.deadline is not None:
                at, words = self.now + drain.deadline - self.wall, f"of maintenance: {drain.reason}"
                found.append(_Deadline(at, policy.warning, Reason.MAINTENANCE, words))
        if (
            (excess := self._excess(lease))
            and policy.over_memory == "end"
            and lease.kind != "remote"
        ):
            is_warned = lease.reason == Reason.MEMORY and lease.due_at is not None
            at = (lease.due_at or 0) if is_warned else self.now + policy.warning
            found.append(_Deadline(at, policy.warning + 1e-6, Reason.MEMORY, excess))
        is_idle = lease.idle_at is not None and self.now >= lease.idle_at + policy.idle_limit
        if lease.idle_at is not None and (
            policy.reclaim_idle == "always"
            or (policy.reclaim_idle == "when-wanted" and is_idle and self._is_wanted(lease, False))
        ):
            at = lease.idle_at + policy.idle_limit + policy.warning
            found.append(_Deadline(at, policy.warning, Reason.IDLE, "it is idle"))
        return [each for each in found if self.now >= each.at - each.warning_seconds]

    def _check_deadlines(self, lease: Lease) -> None:
        deadlines, due_at = self._deadlines(lease), lease.due_at or 0
        warned_of = next(
            (d for d in deadlines if d.reason == lease.reason and d.at <= due_at + 1), None
        )
        if not deadlines and (excess := self._excess(lease)):  # This warning has no deadline.
            if (lease.reason, lease.due_at) != (Reason.MEMORY, None):
                self.ledger.move(lease, "warned", excess, None, Reason.MEMORY)
            return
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
            is_spared = warned_of.reason == Reason.IDLE and (
                is_making_room
                or (self.policy.reclaim_idle == "when-wanted" and not self._is_wanted(lease, True))
            )
            if not is_spared:
                self.stop(lease, warned_of.reason, f"because {warned_of.words}")
