"""What a caller may see of the host, and why a request gets nothing."""

import time

import msgspec

from outboard.gpus.records import Gpu
from outboard.leases.granting import in_turn, leases_on, state_of, strays_on
from outboard.leases.policy import user_name
from outboard.leases.protocol import GpuView, LeaseView, Snapshot
from outboard.leases.store import Lease, Ledger
from outboard.units import duration_text

MIN_IDLE_SECONDS = 60  # Less is a pause between two steps.
_UNKILLABLE_SECONDS = 5


def snapshot(
    ledger: Ledger, uid: int, now: float, about: Lease | None, is_admin: bool = False
) -> Snapshot:
    queue = in_turn(ledger)
    places = {lease.id: place for place, lease in enumerate(queue, 1)}

    def view(lease: Lease) -> LeaseView:
        is_mine, is_live = lease.uid == uid, lease.state != "ended"
        ends_at = (lease.state == "warned" and lease.due_at) or lease.expires_at
        return LeaseView(
            lease.id,
            user_name(lease.uid),
            is_mine,
            lease.kind,
            lease.label if is_mine or is_admin or lease.kind != "command" else "",
            lease.state,
            lease.count,
            list(lease.gpus),
            lease.since,
            None if ends_at is None or not is_live else ends_at - now,
            None if lease.idle_at is None or not is_live else now - lease.idle_at,
            lease.note,
            places.get(lease.id),
            lease.reason,
            lease.memory_bytes,
            lease.mig or None,
            lease.share or None,
        )

    return Snapshot(
        [_gpu_view(gpu, ledger, uid, is_admin) for gpu in ledger.host.sample.gpus],
        [view(lease) for lease in ledger.live if lease.state != "queued"],
        list(map(view, queue)),
        _alerts(ledger, now),
        lease=view(about) if about else None,
    )


def _gpu_view(gpu: Gpu, ledger: Ledger, uid: int, is_admin: bool) -> GpuView:
    state, reason, lease = state_of(gpu, ledger)
    if lease:
        since = time.strftime("%a %H:%M", time.localtime(lease.since))
        reason = "; ".join(
            filter(
                None, (reason, f"held by {user_name(lease.uid)} since {since} (lease {lease.id})")
            )
        )
    every = leases_on(gpu, ledger)
    if every and not lease:
        reason += "; held by " + ", ".join(f"{user_name(e.uid)} (lease {e.id})" for e in every)
    holders = [
        msgspec.structs.replace(
            holder, is_mine=is_mine, command=holder.command if is_mine or is_admin else None
        )
        for holder in gpu.holders
        for is_mine in [holder.user == user_name(uid)]
    ]
    return GpuView(
        gpu.index,
        gpu.uuid,
        gpu.name,
        state,
        reason,
        lease.id if lease else None,
        gpu.utilization,
        gpu.total_bytes,
        gpu.free_bytes,
        holders,
        [each.id for each in every],
        _fault_of(gpu),
        gpu.temperature_celsius,
        gpu.power_watts,
    )


def _fault_of(gpu: Gpu) -> str | None:
    return None if gpu.cause == "no-visible-gpu" else gpu.cause


def _alerts(ledger: Ledger, now: float) -> list[str]:
    """Say which GPUs have faults, and where they disagree with the leases."""
    sample, alerts = ledger.host.sample, []
    if sample.problem:
        alerts.append(f"The GPUs cannot be read ({sample.cause}). {sample.problem}")
    owners = {pid: lease for lease in ledger.live for pid, _ in lease.members}
    for gpu in sample.gpus:
        state, reason, lease = state_of(gpu, ledger)
        strays = strays_on(gpu, leases_on(gpu, ledger))
        if _fault_of(gpu):
            alerts.append(f"GPU {gpu.index} has a {reason} ({gpu.cause}).")
        for holder in strays:
            who = f"process {holder.pid}" + f" of {holder.user}" * bool(holder.user)
            outside = (
                f"outside its lease {owners[holder.pid].id}"
                if holder.pid in owners
                else "without a lease"
            )
            alerts.append(
                f"GPU {gpu.index} is used by {who}, {outside}."
                + (f" It belongs to lease {lease.id}." if lease else "")
            )
        if state == "foreign" and not strays:
            alerts.append(f"GPU {gpu.index}: {reason}.")
    for lease in ledger.live:
        if lease.state == "stopping" and now > (lease.due_at or 0) + _UNKILLABLE_SECONDS:
            pids = ", ".join(str(pid) for pid, _ in lease.members)
            alerts.append(
                f"Lease {lease.id} cannot end: process {pids} survives SIGKILL, or the daemon "
                "lacks CAP_KILL."
            )
        if sample.gpus and not set(lease.cards) <= {gpu.uuid for gpu in sample.gpus}:
            alerts.append(f"A GPU of lease {lease.id} no longer answers.")
    return alerts


def no_gpus(seen: Snapshot, why: str, advice: str) -> str:
    lines = [f"No GPUs available for allocation: {why}."]
    lines += [f"  GPU {gpu.index}: {gpu.reason or gpu.state}" for gpu in seen.gpus] or seen.alerts
    for lease in seen.leases:
        if lease.is_mine and (lease.idle_seconds or 0) >= MIN_IDLE_SECONDS:
            lines.append(
                f"Your lease {lease.id} ({lease.label}) has been idle for "
                f"{duration_text(lease.idle_seconds or 0)}: `outboard lease release {lease.id}` "
                "frees it."
            )
    return "\n".join([*lines, advice]).strip()
