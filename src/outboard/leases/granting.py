"""Which GPUs are free, and who gets them: in order of arrival, and all or none."""

from outboard.gpus.records import Gpu
from outboard.leases.policy import Policy
from outboard.leases.store import Lease, Ledger
from outboard.units import size_text

BIND_SECONDS = 60
UNEXPLAINED_BYTES = 1 << 30  # A process in another container takes memory, and is not listed.


def unavailability(gpu: Gpu, ledger: Ledger) -> tuple[str, str] | None:
    """Return why a GPU could not be granted even if no lease had it, as a state and in words."""
    if gpu.cause or not gpu.uuid:
        problem = gpu.problem or "it has no UUID"
        return "faulty", f"hardware fault: {problem}" if gpu.cause != "no-visible-gpu" else problem
    if drain := ledger.host.drains.get(gpu.uuid):
        return "drained", f"in maintenance: {drain.reason}"
    if gpu.is_mig:
        return "mig", "in MIG mode"
    if gpu.mode == "prohibited":
        return "drained", "its compute mode is prohibited"
    return None


def state_of(gpu: Gpu, ledger: Ledger) -> tuple[str, str, Lease | None]:
    lease = next((each for each in ledger.live if gpu.uuid in each.gpus), None)
    if unfit := unavailability(gpu, ledger):
        return *unfit, lease
    if lease:
        return "leased", "", lease
    if jobs := [holder for holder in gpu.holders if holder.kind == "compute"]:
        who = ", ".join(
            f"process {job.pid}" + f" of {job.user}" * bool(job.user) for job in jobs[:5]
        )
        return "foreign", f"used without a lease, by {who}", None
    used = (gpu.total_bytes or 0) - (gpu.free_bytes or 0) - (gpu.reserved_bytes or 0)
    if (used := used - sum(holder.used_bytes or 0 for holder in gpu.holders)) > UNEXPLAINED_BYTES:
        return "foreign", f"{size_text(used)} of it is used without a lease", None
    return "free", "", None


def grant(ledger: Ledger, policy: Policy, now: float, wall: float) -> None:
    """Grant what can be, and note for every other waiter why it waits."""
    states = {gpu.uuid or "": state_of(gpu, ledger)[0] for gpu in ledger.host.sample.gpus}
    free = [uuid for uuid, state in states.items() if state == "free"]
    possible, ahead = sum(state in ("free", "leased") for state in states.values()), None
    for lease in [each for each in ledger.live if each.state == "queued"]:
        quota = policy.limits_of(lease.uid).max_gpus
        held = sum(len(each.gpus) for each in ledger.live if each.uid == lease.uid)
        if quota is not None and held + lease.count > quota:
            lease.note = f"the quota is {quota} GPU(s), and {held} are held"
        elif lease.count > possible:
            lease.note = f"only {possible} GPU(s) can be leased at present"
        elif ahead:
            lease.note = f"lease {ahead.id} is ahead in the queue"
        elif lease.count > len(free):
            lease.note, ahead = f"{len(free)} of the {lease.count} GPU(s) are free", lease
        else:
            lease.gpus = tuple(
                sorted(free, key=lambda uuid: uuid not in lease.preferred)[: lease.count]
            )
            free = [uuid for uuid in free if uuid not in lease.gpus]
            lease.granted_at, lease.since = now, wall
            lease.expires_at = lease.seconds and now + lease.seconds
            ledger.move(lease, "granted", due_at=now + BIND_SECONDS)
