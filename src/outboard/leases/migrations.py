"""The steps from each version of the lease database to the next. All run in one transaction."""

import sqlite3
from typing import Any

import msgspec

# How the sentences of version 1 start.
_REASONS_OF_VERSION_1 = {
    "its time is up": "expired",
    "of maintenance": "maintenance",
    "it is idle": "idle",
    "released by": "released",
    "its program ended": "finished",
}


def _name_reasons(connection: sqlite3.Connection) -> None:
    """Version 1 kept only a sentence on why a lease was warned or stopped."""
    for number, text in connection.execute("SELECT id, record FROM leases").fetchall():
        record = msgspec.json.decode(text, type=dict[str, Any])
        warning, note = record.pop("warned_of", ""), record.get("note", "")
        why = warning if record.get("state") == "warned" else note.removeprefix("because ")
        fitting = (name for start, name in _REASONS_OF_VERSION_1.items() if why.startswith(start))
        text = msgspec.json.encode(record | {"reason": next(fitting, None)}).decode()
        connection.execute("UPDATE leases SET record = ? WHERE id = ?", (text, number))


def _add_usage(connection: sqlite3.Connection) -> None:
    """Version 2 had only whole GPUs, and no record of use. Its events tell the times."""
    connection.execute(
        """CREATE TABLE usage (lease INTEGER PRIMARY KEY, uid INTEGER NOT NULL, asked REAL,
           granted REAL, ended REAL, gpus REAL, watched REAL NOT NULL DEFAULT 0,
           busy REAL NOT NULL DEFAULT 0)"""
    )
    connection.execute(
        """INSERT INTO usage (lease, uid, asked, granted, ended, gpus)
           SELECT leases.id, uid, min(CASE what WHEN 'queued' THEN at END),
                  min(CASE what WHEN 'granted' THEN at END),
                  CASE WHEN NOT is_live THEN max(at) END, json_extract(record, '$.count')
           FROM events JOIN leases ON leases.id = lease GROUP BY lease"""
    )
    connection.execute(
        """UPDATE leases
           SET record = json_set(record, '$.share', json_array_length(record, '$.gpus'))
           WHERE is_live"""
    )
    served = "SELECT uid, max(lease) FROM usage WHERE granted IS NOT NULL GROUP BY uid"
    turns = msgspec.json.encode(dict(connection.execute(served).fetchall())).decode()
    connection.execute("UPDATE host SET record = json_set(record, '$.turns', json(?))", (turns,))


MIGRATIONS = (_name_reasons, _add_usage)
