"""Time a lease, and summing up use, beside a history of 100 and of 100,000."""

import contextlib
import os
import secrets
import tempfile
import time
from pathlib import Path

from tables import print_row, spread

from outboard.gpus import survey
from outboard.gpus.records import Gpu, Machine
from outboard.leases import policy, protocol
from outboard.leases.broker import Broker, Caller
from outboard.leases.store import Store

HISTORIES, ROUNDS = (100, 100_000), 21
_COPY = """
    WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?)
    INSERT INTO leases (uid, request_id, is_live, record)
    SELECT uid, hex(randomblob(16)), 0, record FROM copies, leases WHERE id = 1
"""
_COPY_USAGE = """
    INSERT INTO usage SELECT id, id % 30, asked, granted, ended, gpus, watched, busy
    FROM leases, usage WHERE id > 1 AND lease = 1
"""


def _read_gpus() -> Machine:
    """Pay for asking NVML, and go on with a GPU that is certain to be free."""
    survey.read()
    return Machine(gpus=(Gpu(0, "GPU-0"),))


def _lease_once(broker: Broker) -> float:
    caller, started = Caller(os.getuid(), os.getpid()), time.perf_counter()
    lease = broker.handle(caller, protocol.Acquire(secrets.token_hex(16), 1)).lease
    broker.handle(caller, protocol.Release(lease.id))
    return time.perf_counter() - started


def _sum_up(broker: Broker) -> float:
    started = time.perf_counter()
    broker.handle(Caller(os.getuid(), os.getpid()), protocol.Usage(30 * 86400))
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        brokers = [Broker(Store(Path(folder, str(n))), policy.ALONE, _read_gpus) for n in HISTORIES]
        for broker, count in zip(brokers, HISTORIES, strict=True):
            _lease_once(broker)
            with contextlib.closing(broker.store.connect()) as connection:
                connection.execute(_COPY, (count,))
                connection.execute(_COPY_USAGE)
        rows = {
            title: [list(map(job, brokers)) for _ in range(ROUNDS)]
            for title, job in (("A lease", _lease_once), ("`host usage`", _sum_up))
        }
    print_row("", *(f"After {count:,} leases, ms" for count in HISTORIES), "Ratio", is_head=True)
    for title, pairs in rows.items():
        times = (spread(each, 1e3) for each in zip(*pairs, strict=True))
        print_row(title, *times, spread([b / a for a, b in pairs]))


if __name__ == "__main__":
    main()
