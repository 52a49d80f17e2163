"""What each user has held, used and waited for. It has one row for each lease."""

import sqlite3

from outboard.leases.policy import user_name
from outboard.leases.protocol import UserUsage

SCHEMA = (
    # Times are seconds since 1970. Of the time held, only `watched` seconds had readings.
    """CREATE TABLE usage (lease INTEGER PRIMARY KEY, uid INTEGER NOT NULL, asked REAL,
       granted REAL, ended REAL, gpus REAL, watched REAL NOT NULL DEFAULT 0,
       busy REAL NOT NULL DEFAULT 0)""",
)
# A lease that began before the period counts with the part of its time that lies inside.
_SUMS = """
    WITH parts AS (
        SELECT uid, gpus, watched, busy, max(coalesce(ended, :now) - granted, 1e-9) AS length,
               max(coalesce(ended, :now) - max(granted, :start), 0) AS held,
               max(coalesce(granted, ended, :now) - max(asked, :start), 0) AS waited
        FROM usage WHERE coalesce(ended, :now) >= :start)
    SELECT uid, count(held), total(held * gpus), total(min(watched / length, 1) * held * gpus),
           total(min(busy / length, 1) * held * gpus), sum(waited)
    FROM parts GROUP BY uid ORDER BY 3 DESC
"""


def by_user(connection: sqlite3.Connection, now: float, seconds: float) -> list[UserUsage]:
    rows = connection.execute(_SUMS, {"now": now, "start": now - seconds})
    return [
        UserUsage(
            user_name(uid),
            leases,
            held / 3600,
            used / 3600 if watched else None,
            max(held - watched, 0) / 3600,
            None if waited is None else waited / 3600,
        )
        for uid, leases, held, watched, used, waited in rows
    ]
