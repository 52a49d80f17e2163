import contextlib
import itertools
import signal
import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from msgspec import structs

from outboard.errors import HostUnavailable, LeaseRefused
from outboard.gpus.records import Gpu, Holder, Machine
from outboard.leases import protocol
from outboard.leases.broker import Broker, Caller
from outboard.leases.policy import Limits, Policy
from outboard.leases.store import Store
from outboard.process.table import Process, Processes

ANN, BOB, QUOTA = 5001, 5002, 3
GIB = 1 << 30


def card(index, **fields):
    return Gpu(index, f"GPU-{index}", total_bytes=16 * GIB, free_bytes=16 * GIB, **fields)


class World(Processes):
    """A clock, four GPUs and a process table, with a real database."""

    def __init__(self, folder):
        self.now, self.boot, self.table, self.signals = 1000.0, "first", {}, []
        self.gpus, self._numbers = (
            [card(n, utilization=50) for n in range(4)],
            itertools.count(10),
        )
        policy = Policy(1, max_gpus=QUOTA, users={str(BOB): Limits(4)})
        self.broker = Broker(
            Store(Path(folder, "db")),
            policy,
            lambda: Machine(gpus=tuple(self.gpus)),
            self,
            lambda: self.now,
            lambda: self.now,
        )

    def boot_id(self):
        return self.boot

    def find(self, pid):
        return self.table.get(pid)

    def every(self):
        return list(self.table.values())

    def send(self, process, number):
        self.signals.append((process.pid, number))
        if number == signal.SIGKILL:
            self.table.pop(process.pid, None)

    def spawn(self, uid, parent=0):
        pid = next(self._numbers)
        self.table[pid] = Process(pid, pid, uid, parent)
        return Caller(uid, pid)

    def acquire(self, uid, count, **how):
        caller = self.spawn(uid)
        lease = self.broker.handle(caller, protocol.Acquire(str(caller.pid), count, **how)).lease
        if lease.state == "granted":
            self.broker.handle(caller, protocol.Bind(lease.id, caller.pid))
        return caller, lease.id

    def after(self, seconds, lease=None):
        self.now += seconds
        return self.broker.handle(Caller(0, 1), protocol.Look(lease, is_fresh=True))


def size_of(lease):
    return lease.count * (lease.gpu_memory_bytes or 16 * GIB) / (16 * GIB)


class Race(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.world, self.clients, self.seen = World(self.folder.name), {}, {}

    def teardown(self):
        self.folder.cleanup()

    @rule(
        asks=st.lists(
            st.tuples(
                st.sampled_from([ANN, BOB]),
                st.integers(1, 4),
                st.booleans(),
                st.sampled_from([None, None, 4 * GIB, 10 * GIB]),
            ),
            max_size=12,
        )
    )
    def ask(self, asks):
        for uid, count, wait, memory in asks[: max(50 - len(self.clients), 0)]:
            with contextlib.suppress(LeaseRefused):
                caller, lease = self.world.acquire(uid, count, wait=wait, memory_bytes=memory)
                self.clients[lease] = caller
            self.promises_hold()

    @rule(index=st.integers(0, 3), reason=st.sampled_from([None, "fan"]))
    def drain(self, index, reason):
        self.world.broker.handle(Caller(0, 1), protocol.Drain(str(index), reason))

    @rule()
    def idle_for_long(self):
        """Each program ends at its SIGTERM, and each waiter starts when it may."""
        world = self.world
        world.gpus = [structs.replace(gpu, utilization=0) for gpu in world.gpus]
        for seconds in (3, 3, 1800, 600):
            seen = world.after(seconds)
        queued, has_taken = {each.id for each in seen.queue}, False
        while stopping := [each for each in seen.leases if each.state == "stopping"]:
            has_taken |= any(each.reason == "idle" for each in stopping)
            for each in stopping:
                if caller := self.clients.pop(each.id, None):
                    world.table.pop(caller.pid, None)
            world.after(1)
            seen = world.after(1)
        assert not has_taken or queued & {each.id for each in seen.leases}
        self.seen = {each.id: each for each in seen.leases + seen.queue}

    @rule(pick=st.integers(0, 5), how=st.sampled_from(["die", "release", "bind"]))
    def act(self, pick, how):
        for lease, caller in list(self.clients.items())[pick : pick + 1]:
            if how == "die":
                del self.world.table[caller.pid], self.clients[lease]
            else:
                with contextlib.suppress(LeaseRefused):
                    self.world.broker.handle(
                        caller,
                        protocol.Release(lease)
                        if how == "release"
                        else protocol.Bind(lease, caller.pid),
                    )

    @rule(
        index=st.integers(0, 3),
        fields=st.sampled_from(
            [
                {},
                {},
                {"is_mig": True},
                {"cause": "gpu-ecc-error"},
                {"holders": (Holder(2, 1, "compute"),)},
            ]
        ),
    )
    def change_a_gpu(self, index, fields):
        self.world.gpus[index] = card(index, **fields)

    @rule(seconds=st.sampled_from([1, 61]), event=st.sampled_from([None, None, "restart", "boot"]))
    def time_passes(self, seconds, event):
        if event == "boot":
            self.world.boot, self.world.table = f"{self.world.boot}+", {}
        elif event:
            self.world.broker.restart()
        self.world.now += seconds

    @invariant()
    def promises_hold(self):
        seen, world = self.world.after(0), self.world
        self.clients = {
            n: caller for n, caller in self.clients.items() if caller.pid in world.table
        }
        assert not any(lease.gpus for lease in seen.queue)
        assert all(len(lease.gpus) == lease.count for lease in seen.leases)
        for gpu in world.gpus:
            sizes = [e.gpu_memory_bytes or 16 * GIB for e in seen.leases if gpu.uuid in e.gpus]
            assert sum(sizes) <= 16 * GIB
        held = {str(ANN): 0, str(BOB): 0}
        for lease in seen.leases:
            held[lease.user] += size_of(lease)
        assert held[str(ANN)] <= QUOTA
        live = {lease.id: lease for lease in seen.leases + seen.queue}
        assert all(n in self.clients or lease.state == "stopping" for n, lease in live.items())
        in_service = {gpu.uuid for gpu in seen.gpus if gpu.state in ("free", "leased", "shared")}
        for lease in seen.leases:
            if not (self.seen.get(lease.id) and self.seen[lease.id].gpus):
                assert in_service >= set(lease.gpus)
                assert not any(gpu.holders for gpu in world.gpus if gpu.uuid in lease.gpus)
                for earlier in (e for e in seen.queue if e.id < lease.id and e.user == lease.user):
                    quota = QUOTA if earlier.user == str(ANN) else 4
                    is_over = held[earlier.user] + size_of(earlier) > quota
                    assert is_over or earlier.count > len(in_service)
        users = [lease.user for lease in seen.queue]
        assert len(set(users[:2])) == len(set(users))  # Nobody waits behind two of another's.
        self.seen = live


Race.TestCase.settings = settings(max_examples=20, stateful_step_count=30)
test_fifty_clients_never_share_a_gpu_or_jump_the_queue = Race.TestCase


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_idle_leases_are_warned_only_when_wanted_and_go_one_at_a_time(world):
    world.gpus = [Gpu(n, f"GPU-{n}", utilization=n // 2 * 90 if n < 3 else None) for n in range(4)]
    owners = [world.acquire(BOB, 1) for _ in range(4)]
    child = world.spawn(BOB, parent=owners[0][0].pid)
    world.spawn(ANN, parent=child.pid)
    world.after(5)
    assert {lease.state for lease in world.after(7200).leases} == {"active"}
    with pytest.raises(
        LeaseRefused,
        match=r"(?s)No GPUs available for allocation.*held by 5002 since.*lease release 1",
    ):
        world.acquire(BOB, 1)
    _, waiter = world.acquire(ANN, 1, wait=True)
    assert [lease.state for lease in world.after(1).leases] == [
        "warned",
        "warned",
        "active",
        "active",
    ]
    world.after(599)
    assert world.signals == []
    world.after(1)
    assert sorted(world.signals) == [
        (owners[0][0].pid, signal.SIGTERM),
        (child.pid, signal.SIGTERM),
    ]
    del world.table[owners[0][0].pid]
    assert world.after(1, waiter).lease.state == "queued"  # Its orphan still runs.
    del world.table[child.pid]
    assert world.after(1, waiter).lease.state == "granted" and len(world.signals) == 2
    assert world.after(1, owners[1][1]).lease.state == "active"


@pytest.mark.parametrize(("uid", "count"), [(ANN, 3), (BOB, 3)], ids=["quota", "too few are idle"])
def test_an_idle_lease_stays_if_its_end_would_start_nobody(world, uid, count):
    world.gpus = [card(n, utilization=0 if n == 0 else 90) for n in range(4)]
    _, idle = world.acquire(5003, 1)
    world.acquire(ANN, 2 if uid == BOB else 1)
    world.acquire(uid, count, wait=True)
    assert {world.after(n, idle).lease.state for n in (3, 3, 1800, 600, 9)} == {"active"}


def test_shares_are_packed_do_not_starve_a_whole_request_and_count_in_a_quota(world):
    world.gpus = [card(0), card(1)]
    first, second, _ = (world.acquire(ANN, 1, memory_bytes=n * GIB) for n in (8, 6, 12))
    assert [each.gpus for each in world.after(0).leases] == [["GPU-0"], ["GPU-0"], ["GPU-1"]]
    _, whole = world.acquire(BOB, 1, wait=True)
    _, late = world.acquire(ANN, 1, memory_bytes=GIB, wait=True)
    assert "is ahead" in world.after(1, late).lease.note
    del world.table[first[0].pid], world.table[second[0].pid]
    assert [world.after(1, each).lease.gpus for each in (whole, late)] == [["GPU-0"], ["GPU-1"]]
    world.broker.policy = Policy(1, max_gpus=1)
    world.acquire(ANN, 1, memory_bytes=2 * GIB)
    with pytest.raises(LeaseRefused, match=r"quota is 1 GPU\(s\), and 0.938"):
        world.acquire(ANN, 1, memory_bytes=2 * GIB)


@pytest.mark.parametrize("has_readings", [True, False])
def test_a_share_is_judged_by_its_own_processes(world, has_readings):
    world.gpus = [card(0, utilization=90)]
    (busy, _), (quiet, lease) = (world.acquire(u, 1, memory_bytes=8 * GIB) for u in (ANN, BOB))
    holders = (
        Holder(busy.pid, 9 * GIB, "compute", "ann", utilization=90 if has_readings else None),
        Holder(quiet.pid, GIB, "compute", "bob"),
    )
    world.gpus = [card(0, utilization=90, holders=holders)]
    world.acquire(5003, 1, memory_bytes=4 * GIB, wait=True)
    for seconds in (3, 3, 1800, 600):
        world.table[busy.pid] = Process(busy.pid, busy.pid, ANN, cpu_seconds=world.now + seconds)
        seen = world.after(seconds, lease)
    assert [(each.state, each.reason) for each in seen.leases] == [
        ("warned", "memory"),
        ("stopping", "idle"),
    ]
    assert world.signals == [(quiet.pid, signal.SIGTERM)]


def test_usage_counts_the_part_of_each_lease_that_lies_in_the_period(world):
    owner, _ = world.acquire(BOB, 4)
    world.acquire(ANN, 1, wait=True)
    for _ in range(180):
        world.after(10)
    del world.table[owner.pid]
    world.after(0)
    bob, ann = world.broker.handle(Caller(0, 1), protocol.Usage(900)).usage
    assert (bob.held_gpu_hours, bob.used_gpu_hours, bob.waited_hours) == (1, 0.5, 0)
    assert (ann.used_gpu_hours, ann.waited_hours) == (None, 0.25)


def test_a_lease_that_is_overdue_still_gets_its_whole_warning_and_can_be_renewed(world):
    owner, lease = world.acquire(ANN, 1, seconds=3600)
    assert world.after(9000, lease).lease.seconds_left == 600
    assert world.broker.handle(owner, protocol.Renew(lease)).lease.state == "active"
    world.broker.handle(Caller(0, 1), protocol.Drain("0", "new fan", 60))
    assert "new fan" in world.after(1, lease).lease.note and not world.signals
    assert [world.after(seconds, lease).lease.state for seconds in (600, 60, 1)] == [
        "stopping",
        "stopping",
        "ended",
    ]
    assert world.after(1).gpus[0].state == "drained"
    with pytest.raises(LeaseRefused, match="longest lease"):
        world.acquire(ANN, 1, seconds=90_000)


def test_asking_twice_is_one_lease_and_a_reused_process_id_is_a_stranger(world):
    owner, lease = world.acquire(ANN, 1)
    assert world.broker.handle(owner, protocol.Acquire(str(owner.pid), 1)).lease.id == lease
    world.table[owner.pid] = Process(owner.pid, 999, ANN)
    assert world.after(1, lease).lease.state == "ended" and not world.signals


def test_a_caller_that_cannot_be_seen_hears_of_hidepid(world):
    with pytest.raises(LeaseRefused, match="hidepid"):
        world.broker.handle(Caller(ANN, 999), protocol.Acquire("a", 1))


def test_history_costs_nothing(world):
    def steps():
        counted, connect = [], Store.connect

        def counting():
            connection = connect(world.broker.store)
            connection.set_progress_handler(lambda: counted.append(1), 1)
            return connection

        world.broker.store.connect = counting
        del world.table[world.acquire(ANN, 1)[0].pid]
        return len(counted)

    few = [steps() for _ in range(3)][-1]
    with contextlib.closing(sqlite3.connect(world.broker.store.path)) as connection, connection:
        rows = ((ANN, f"old {n}") for n in range(100_000))
        connection.executemany("INSERT INTO leases VALUES (NULL, ?, ?, 0, '{}')", rows)
    assert steps() == few


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:60] + b"\0\0\0\x63" + data[64:], "format version 99"),
        (lambda data: data[:5000], "is damaged"),
        (lambda data: b"notes" * 999, "is damaged"),
        (lambda data: data.replace(b'"state"', b'"stat:!'), "is damaged"),
    ],
)
def test_a_newer_or_damaged_database_is_left_untouched(world, spoil, words):
    world.acquire(ANN, 1)
    file = world.broker.store.path
    file.write_bytes(spoilt := spoil(file.read_bytes()))
    with pytest.raises(HostUnavailable, match=words):
        world.acquire(ANN, 1)
    assert file.read_bytes() == spoilt
