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


MIGRATIONS = (_name_reasons,)
