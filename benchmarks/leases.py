"""Time taking a lease and giving it back, beside a history of 100 and of 100,000."""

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


def _read_gpus() -> Machine:
    """Pay for asking NVML, and go on with a GPU that is certain to be free."""
    survey.read()
    return Machine(gpus=(Gpu(0, "GPU-0"),))


def _lease_once(broker: Broker) -> float:
    caller, started = Caller(os.getuid(), os.getpid()), time.perf_counter()
    lease = broker.handle(caller, protocol.Acquire(secrets.token_hex(16), 1)).lease
    broker.handle(caller, protocol.Release(lease.id))
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        brokers = [Broker(Store(Path(folder, str(n))), policy.ALONE, _read_gpus) for n in HISTORIES]
        for broker, count in zip(brokers, HISTORIES, strict=True):
            _lease_once(broker)
            with contextlib.closing(broker.store.connect()) as connection:
                connection.execute(_COPY, (count,))
        pairs = [list(map(_lease_once, brokers)) for _ in range(ROUNDS)]
    print_row(*(f"After {count:,} leases, ms" for count in HISTORIES), "Ratio", is_head=True)
    print_row(
        *(spread(times, 1e3) for times in zip(*pairs, strict=True)),
        spread([b / a for a, b in pairs]),
    )


if __name__ == "__main__":
    main()
