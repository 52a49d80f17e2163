"""Log what happens on the host, and tell the policy's `notify` command of warnings and faults."""

import concurrent.futures
import shlex
from collections.abc import Callable

from outboard.errors import printable
from outboard.leases.policy import Policy, user_name
from outboard.leases.protocol import Snapshot
from outboard.leases.store import Store
from outboard.process import children

NOTIFY_SECONDS = 30


class News:
    def __init__(self, store: Store, log: Callable[[str], None]) -> None:
        self._store, self._log = store, log
        self._last_event = store.last_event()
        self._alerts: set[str] = set()
        self._faults: set[tuple[int, str, str]] = set()
        self._notifier = concurrent.futures.ThreadPoolExecutor(2)

    def tell(self, seen: Snapshot, policy: Policy) -> None:
        for self._last_event, lease, uid, what in self._store.events_after(self._last_event):  # noqa: B020
            state, _, note = what.partition(" ")
            line = f"Lease {lease} of {user_name(uid)} is {state}" + f": {note}" * bool(note) + "."
            self._log(line)
            if state == "warned":
                self._notify(policy, "warning", user_name(uid), line)
        self.tell_alerts(seen.alerts)
        users = {lease.id: lease.user for lease in seen.leases}
        placed = {number for gpu in seen.gpus for number in gpu.leases}
        known_gpus = {gpu.uuid for gpu in seen.gpus}
        # A GPU that is lost has no UUID, and so no leases.
        bereft = [
            each.id
            for each in seen.leases
            if each.id not in placed or not (each.mig or known_gpus.issuperset(each.gpus))
        ]
        faults = {
            (gpu.index, gpu.reason.partition(";")[0], user)
            for gpu in seen.gpus
            if gpu.fault
            for user in [users[number] for number in (gpu.leases if gpu.uuid else bereft)] or [""]
        }
        known = {index for index, _, _ in self._faults}
        for index, reason, user in sorted(fault for fault in faults if fault[0] not in known):
            self._notify(policy, "fault", user, f"GPU {index} has a {reason}.")
        self._faults = faults

    def tell_alerts(self, alerts: list[str]) -> None:
        for line in sorted(set(alerts) - self._alerts):
            self._log(line)
        self._alerts = set(alerts)

    def _notify(self, policy: Policy, kind: str, user: str, message: str) -> None:
        """No shell reads the arguments."""
        if policy.notify:
            command = (
                shlex.split(policy.notify) if isinstance(policy.notify, str) else policy.notify
            )
            self._notifier.submit(self._run, [*command, kind, user, printable(message)])

    def _run(self, command: list[str]) -> None:
        done = children.run_one(command, NOTIFY_SECONDS)
        if done.exit_code != 0:
            said = (done.output + done.errors).strip()[-300:] or f"exit code {done.exit_code}"
            self._log(f"The notify command failed: {said}")

    def close(self) -> None:
        self._notifier.shutdown(wait=False, cancel_futures=True)
