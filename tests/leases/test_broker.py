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

from outboard.errors import HostUnavailable, LeaseRefused
from outboard.gpus.records import Gpu, Holder, Machine
from outboard.leases import protocol
from outboard.leases.broker import Broker, Caller
from outboard.leases.policy import Limits, Policy
from outboard.leases.store import Store
from outboard.process.table import Process, Processes

ANN, BOB, QUOTA = 5001, 5002, 3


class World(Processes):
    """A clock, four GPUs and a process table, with a real database."""

    def __init__(self, folder):
        self.now, self.boot, self.table, self.signals = 1000.0, "first", {}, []
        self.gpus, self._numbers = (
            [Gpu(n, f"GPU-{n}", utilization=50) for n in range(4)],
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


class Race(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.world, self.clients, self.seen = World(self.folder.name), {}, {}

    def teardown(self):
        self.folder.cleanup()

    @rule(
        asks=st.lists(
            st.tuples(st.sampled_from([ANN, BOB]), st.integers(1, 4), st.booleans()), max_size=12
        )
    )
    def ask(self, asks):
        for uid, count, wait in asks[: max(50 - len(self.clients), 0)]:
            with contextlib.suppress(LeaseRefused):
                caller, lease = self.world.acquire(uid, count, wait=wait)
                self.clients[lease] = caller
                self.promises_hold()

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
        self.world.gpus[index] = Gpu(index, f"GPU-{index}", **fields)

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
        held = [uuid for lease in seen.leases for uuid in lease.gpus]
        assert len(held) == len(set(held)) and not any(lease.gpus for lease in seen.queue)
        assert all(len(lease.gpus) == lease.count for lease in seen.leases)
        ann = sum(lease.count for lease in seen.leases if lease.user == str(ANN))
        assert ann <= QUOTA
        live = {lease.id: lease for lease in seen.leases + seen.queue}
        assert all(n in self.clients or lease.state == "stopping" for n, lease in live.items())
        possible = sum(gpu.state in ("free", "leased") for gpu in seen.gpus)
        for lease in seen.leases:
            if not (self.seen.get(lease.id) and self.seen[lease.id].gpus):
                assert all(
                    gpu == Gpu(gpu.index, gpu.uuid, utilization=gpu.utilization)
                    for gpu in world.gpus
                    if gpu.uuid in lease.gpus
                )
                for earlier in (each for each in seen.queue if each.id < lease.id):
                    assert earlier.count > possible or (
                        earlier.user == str(ANN) and ann + earlier.count > QUOTA
                    )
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
