"""How much a lease uses its GPUs, and whether taking an idle one back would let a waiter start."""

from collections.abc import Collection

from outboard.gpus.records import Gpu
from outboard.leases import granting
from outboard.leases.policy import Policy
from outboard.leases.store import Lease, Ledger

IDLE_GPU_PERCENT = 5


def utilization(lease: Lease, gpu: Gpu, ledger: Ledger) -> int | None:
    """Return the percent of this GPU that is the lease's own work, or None if that is unknown."""
    if lease.mig or gpu.utilization is None:
        return None
    if lease.is_whole or gpu.utilization < IDLE_GPU_PERCENT:
        return gpu.utilization
    leases, members = granting.leases_on(gpu, ledger), {pid for pid, _ in lease.members}
    own = [holder for holder in gpu.holders if holder.pid in members]
    if any(holder.user is None for holder in granting.strays_on(gpu, leases)):
        return None  # That may be its own, under another number.
    if any(holder.utilization is not None for holder in gpu.holders):
        return min(sum(holder.utilization or 0 for holder in own), 100)
    if len(own) == len(gpu.holders):
        return gpu.utilization if own or len(leases) == 1 else None
    # With no reading for each process: work on a GPU needs a context, and a core that feeds it.
    is_explained = not lease.is_computing and any(each.is_computing for each in leases)
    return 0 if not own or is_explained else None


def helps(lease: Lease, idle: Collection[Lease], ledger: Ledger, policy: Policy) -> bool:
    """Whether some waiter would start without some of the idle leases, and needs this one's end."""
    if not any(each.state == "queued" for each in ledger.live):
        return False
    ending = {each.id for each in ledger.live if each.state == "stopping"}

    def starters(without: set[int]) -> set[int]:
        planned = granting.plan(ledger, policy, without | ending)
        return {each.id for each, places in planned if not isinstance(places, str)}

    every = {lease.id, *(each.id for each in idle)}
    # Spare the others card by card, and last of all those beside it.
    groups: dict[object, set[int]] = {}
    for each in sorted(idle, key=lambda each: each.cards == lease.cards):
        key = each.id if each.cards == lease.cards else each.cards
        groups.setdefault(key, set()).update({each.id} - {lease.id})
    for waiter in sorted(starters(every) - starters(set())):
        needed = set(every)
        for group in groups.values():
            if waiter in starters(needed - group):
                needed -= group
        if waiter not in starters(needed - {lease.id}):
            return True
    return False
