"""Which GPUs are free, and who gets them: users take turns, and each request gets all or none."""

import collections
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from outboard.gpus.records import Gpu, Holder
from outboard.leases.policy import Policy
from outboard.leases.store import Lease, Ledger
from outboard.units import size_text

BIND_SECONDS = 60
UNEXPLAINED_BYTES = 1 << 30  # A process in another container takes memory, and is not listed.
_ROUNDING = 1e-6  # Of a sum of shares.


def unavailability(gpu: Gpu, ledger: Ledger) -> tuple[str, str] | None:
    """Return why a GPU could not be granted even if no lease had it, as a state and in words."""
    if gpu.cause or not gpu.uuid:
        problem = gpu.problem or "it has no UUID"
        is_hidden = gpu.cause == "no-visible-gpu"
        return ("hidden", problem) if is_hidden else ("faulty", f"hardware fault: {problem}")
    if drain := ledger.host.drains.get(gpu.uuid):
        return "drained", f"in maintenance: {drain.reason}"
    if gpu.is_mig:
        profiles = ", ".join(each.profile for each in gpu.instances)
        return "mig", f"in MIG mode, with {profiles or 'no instance'}"
    if gpu.mode == "prohibited":
        return "drained", "its compute mode is prohibited"
    return None


def leases_on(gpu: Gpu, ledger: Ledger) -> list[Lease]:
    return [lease for lease in ledger.live if gpu.uuid in lease.cards]


def strays_on(gpu: Gpu, leases: Collection[Lease]) -> list[Holder]:
    members = {pid for lease in leases for pid, _ in lease.members}
    return [h for h in gpu.holders if h.kind == "compute" and h.pid not in members]


def capacity_of(gpu: Gpu) -> int:
    return (gpu.total_bytes or 0) - (gpu.reserved_bytes or 0)


def state_of(gpu: Gpu, ledger: Ledger) -> tuple[str, str, Lease | None]:
    """The lease is one that holds the whole GPU."""
    leases = leases_on(gpu, ledger)
    whole = next((lease for lease in leases if lease.is_whole), None)
    if unfit := unavailability(gpu, ledger):
        return *unfit, whole
    if whole:
        return "leased", "", whole
    if leases:
        given = sum(lease.memory_bytes or 0 for lease in leases)
        return "shared", f"shared, with {size_text(given)} given out", None
    if jobs := strays_on(gpu, ()):
        who = ", ".join(
            f"process {job.pid}" + f" of {job.user}" * bool(job.user) for job in jobs[:5]
        )
        return "foreign", f"used without a lease, by {who}", None
    used = capacity_of(gpu) - (gpu.free_bytes or 0)
    if (used := used - sum(holder.used_bytes or 0 for holder in gpu.holders)) > UNEXPLAINED_BYTES:
        return "foreign", f"{size_text(used)} of it is used without a lease", None
    return "free", "", None


def in_turn(ledger: Ledger) -> list[Lease]:
    """Return the queue. Whoever was served longest ago is first, with one request in each round."""
    rounds, keys = collections.Counter[int](), {}
    queue = [lease for lease in ledger.live if lease.state == "queued"]
    for lease in queue:
        keys[lease.id] = not lease.waits, rounds[lease.uid], ledger.host.turns.get(lease.uid, 0)
        rounds[lease.uid] += 1
    return sorted(queue, key=lambda lease: keys[lease.id])


@dataclass(frozen=True)
class Place:
    """A GPU or a MIG instance that is in service, as a plan sees it."""

    uuid: str
    card: str
    profile: str  # Of an instance.
    share: float  # Of its card.
    capacity_bytes: int
    room_bytes: int  # For a further share.
    is_empty: bool

    def can_ever_take(self, lease: Lease) -> bool:
        return self.profile == lease.mig and self.capacity_bytes >= (lease.memory_bytes or 0)

    def takes(self, lease: Lease) -> bool:
        has_room = bool(lease.memory_bytes and self.room_bytes >= lease.memory_bytes)
        return self.can_ever_take(lease) and (self.is_empty or has_room)

    def share_for(self, lease: Lease) -> float:
        return lease.memory_bytes / self.capacity_bytes if lease.memory_bytes else self.share


def places_of(ledger: Ledger, without: Collection[int] = ()) -> list[Place]:
    """Those leases are taken to have ended, with their processes."""
    places = []
    for gpu in ledger.host.sample.gpus:
        uuid, state, every = gpu.uuid or "", state_of(gpu, ledger)[0], leases_on(gpu, ledger)
        staying = [lease for lease in every if lease.id not in without]
        strays = {holder.pid for holder in strays_on(gpu, every)}
        members = {pid for lease in every for pid, _ in lease.members}
        for each in gpu.instances if state == "mig" else ():
            is_held = any(each.uuid in lease.gpus for lease in staying)
            if is_held or members.issuperset(each.pids):
                places.append(Place(each.uuid, uuid, each.profile, each.share, 0, 0, not is_held))
        if state in ("free", "leased", "shared") and (staying or not strays):
            capacity, room = capacity_of(gpu), 0
            if gpu.mode == "default" and not strays and not any(e.is_whole for e in staying):
                # What a lease takes beyond its share is not there to give.
                taken = (max(e.memory_bytes or 0, e.used_bytes.get(uuid, 0)) for e in staying)
                freed = sum(e.used_bytes.get(uuid, 0) for e in every if e.id in without)
                free = (gpu.free_bytes or 0) + freed + UNEXPLAINED_BYTES if staying else capacity
                room = min(capacity - sum(taken), free)
            places.append(Place(uuid, uuid, "", 1, capacity, room, not staying))
    return places


def plan(
    ledger: Ledger, policy: Policy, without: Collection[int] = ()
) -> list[tuple[Lease, list[Place] | str]]:
    """Return each waiter with its places, or with why it waits. This changes nothing."""
    places, found = places_of(ledger, without), list[tuple[Lease, list[Place] | str]]()
    held = collections.defaultdict[int, float](float)
    for lease in ledger.live:
        held[lease.uid] += lease.share * (lease.id not in without)
    ahead: dict[str, Lease] = {}  # By MIG profile, since those do not compete with each other.
    queue = in_turn(ledger)
    quotas = {uid: policy.limits_of(uid).max_gpus for uid in {lease.uid for lease in queue}}
    for lease in queue:
        quota, count = quotas[lease.uid], lease.count
        possible = [place for place in places if place.can_ever_take(lease)]
        chosen = _best_for(lease, possible)
        least = sum(sorted(place.share_for(lease) for place in possible)[:count])
        share = sum(place.share_for(lease) for place in chosen) if len(chosen) == count else least
        outcome: list[Place] | str = chosen
        if quota is not None and held[lease.uid] + share > quota + _ROUNDING:
            outcome = f"the quota is {quota} GPU(s), and {held[lease.uid]:.3g} are held"
        elif count > len(possible):
            outcome = f"only {len(possible)} such GPU(s) can be leased at present"
        elif lease.mig in ahead:
            outcome = f"lease {ahead[lease.mig].id} is ahead in the queue"
        elif count > len(chosen):
            have = "have room" if lease.memory_bytes else "are free"
            outcome, ahead[lease.mig] = f"{len(chosen)} of the {count} GPU(s) {have}", lease
        else:
            held[lease.uid] += share
            places = [_after(place, lease) if place in chosen else place for place in places]
        found.append((lease, outcome))
    return found


def _best_for(lease: Lease, places: list[Place]) -> list[Place]:
    """A share goes where it leaves least room, which keeps other GPUs whole."""

    def rank(place: Place) -> tuple[bool, bool, int]:
        room = place.room_bytes if lease.memory_bytes else 0
        return place.uuid not in lease.preferred, place.is_empty, room

    return sorted((place for place in places if place.takes(lease)), key=rank)[: lease.count]


def _after(place: Place, lease: Lease) -> Place:
    room = max(place.room_bytes - lease.memory_bytes, 0) if lease.memory_bytes else 0
    return dataclasses.replace(place, room_bytes=room, is_empty=False)


def grant(ledger: Ledger, policy: Policy, now: float, wall: float) -> None:
    """Grant what can be, and note for every other waiter why it waits."""
    for lease, places in plan(ledger, policy):
        if isinstance(places, str):
            lease.note = places
            continue
        lease.gpus = tuple(place.uuid for place in places)
        lease.parent = places[0].card if lease.mig else ""
        lease.share = sum(place.share_for(lease) for place in places)
        lease.granted_at, lease.since = now, wall
        lease.expires_at = lease.seconds and now + lease.seconds
        ledger.host.turns[lease.uid] = max(ledger.host.turns.values(), default=0) + 1
        ledger.move(lease, "granted", due_at=now + BIND_SECONDS)
