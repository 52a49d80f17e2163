"""The lease database. A transaction reads the live leases, and writes back those that changed."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from outboard import stored
from outboard.errors import HostUnavailable
from outboard.gpus.records import Machine
from outboard.leases import usage
from outboard.leases.migrations import MIGRATIONS
from outboard.leases.protocol import Reason, UserUsage

FORMAT_VERSION = len(MIGRATIONS) + 1
BUSY_SECONDS = 60
_APPLICATION = 0x4F424C53
# After these errors the file itself may be sound.
_OUT_OF_REACH = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN),
}
_SCHEMA = (
    """CREATE TABLE leases (id INTEGER PRIMARY KEY AUTOINCREMENT, uid INTEGER NOT NULL,
       request_id TEXT NOT NULL, is_live INTEGER NOT NULL, record TEXT NOT NULL,
       UNIQUE (uid, request_id))""",
    "CREATE INDEX live ON leases (id) WHERE is_live",
    # Its key keeps a GPU or an instance from being in two leases, whatever the code above does.
    "CREATE TABLE holds (gpu TEXT PRIMARY KEY, lease INTEGER NOT NULL REFERENCES leases)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, at REAL, lease INTEGER, what TEXT)",
    "CREATE TABLE host (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    *usage.SCHEMA,
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Lease(msgspec.Struct):
    """Times that end in _at are the monotonic clock's. A boot ends them, and every lease."""

    id: int
    uid: int
    kind: str
    label: str
    count: int
    holder: tuple[int, int]  # A process's id and start: the one that asked, until another is bound.
    since: float
    seconds: float | None = None
    preferred: tuple[str, ...] = ()
    state: str = "queued"  # Then granted, active, perhaps warned, stopping and ended.
    note: str = ""
    gpus: tuple[str, ...] = ()
    container: str = ""
    members: tuple[tuple[int, int], ...] = ()  # Remembered, as orphans cannot be traced to it.
    granted_at: float = 0
    expires_at: float | None = None
    idle_at: float | None = None
    cpu: tuple[float, float] | None = None  # When it was last read, and its seconds then.
    reason: Reason | None = None
    due_at: float | None = None  # The deadline for the bind, the stop or SIGKILL, by state.
    waits: bool = True  # If not, it is granted at once or never.
    memory_bytes: int | None = None  # Of each GPU, which it then shares.
    mig: str = ""  # The profile of the instance that is its one GPU.
    parent: str = ""  # That instance's GPU.
    share: float = 0  # The GPUs that it counts for, once it is granted.
    starter: tuple[int, int] | None = None  # The parent of its program, which adopts orphans.
    used_bytes: dict[str, int] = {}  # By its own processes, on each GPU.
    is_computing: bool = True  # Whether they use the CPU.
    read_at: float | None = None  # When its use was last recorded.

    @property
    def is_whole(self) -> bool:
        return not (self.memory_bytes or self.mig)

    @property
    def cards(self) -> tuple[str, ...]:
        return (self.parent,) if self.parent else self.gpus


class Drained(msgspec.Struct, frozen=True):
    reason: str
    deadline: float | None = None  # Seconds since 1970, as a drain outlasts a boot.


class HostRecord(msgspec.Struct):
    boot_id: str = ""
    drains: dict[str, Drained] = {}
    sample: Machine = Machine()
    sampled_at: float | None = None
    seen: float | None = None  # The same time, in seconds since 1970.
    sampling_at: float | None = None  # When someone last set out to take one.
    turns: dict[int, int] = {}  # By user. Whoever was served last has the highest.


class Ledger:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self.wall = connection, time.time()
        row = connection.execute("SELECT record FROM host").fetchone()
        self._host_before = row and row[0]
        self.host = msgspec.json.decode(row[0], type=HostRecord) if row else HostRecord()
        rows = connection.execute("SELECT id, record FROM leases WHERE is_live ORDER BY id")
        self._before: dict[int, str] = dict(rows.fetchall())
        self._leases = [msgspec.json.decode(text, type=Lease) for text in self._before.values()]

    @property
    def live(self) -> list[Lease]:
        return [lease for lease in self._leases if lease.state != "ended"]

    def _one(self, where: str, *values: Any) -> Lease | None:
        row = self._connection.execute(
            f"SELECT id, record FROM leases WHERE {where}", values
        ).fetchone()
        if row is None:
            return None
        loaded = (lease for lease in self._leases if lease.id == row[0])
        return next(loaded, None) or msgspec.json.decode(row[1], type=Lease)

    def query(self, text: str, *values: Any) -> list[Any]:
        return self._connection.execute(text, values).fetchall()

    def by_id(self, number: int) -> Lease | None:
        return self._one("id = ?", number)

    def by_request(self, uid: int, request_id: str) -> Lease | None:
        return self._one("uid = ? AND request_id = ?", uid, request_id)

    def add(self, lease: Lease, request_id: str) -> None:
        insert = "INSERT INTO leases (uid, request_id, is_live, record) VALUES (?, ?, 1, '')"
        lease.id = self._connection.execute(insert, (lease.uid, request_id)).lastrowid or 0
        self._leases.append(lease)
        self.move(lease, "queued")

    def move(
        self,
        lease: Lease,
        state: str,
        note: str = "",
        due_at: float | None = None,
        reason: Reason | None = None,
    ) -> None:
        lease.state, lease.note, lease.due_at, lease.reason = state, note, due_at, reason
        execute = self._connection.execute
        execute(
            "INSERT INTO events (at, lease, what) VALUES (?, ?, ?)",
            (self.wall, lease.id, f"{state} {note}".strip()),
        )
        if state == "queued":
            values = lease.id, lease.uid, self.wall
            execute("INSERT INTO usage (lease, uid, asked) VALUES (?, ?, ?)", values)
        elif state == "granted":
            keys = (f"{gpu} {lease.id}" if lease.memory_bytes else gpu for gpu in lease.gpus)
            self._connection.executemany(
                "INSERT INTO holds VALUES (?, ?)", ((key, lease.id) for key in keys)
            )
            update = "UPDATE usage SET granted = ?, gpus = ? WHERE lease = ?"
            execute(update, (self.wall, lease.share, lease.id))
        elif state == "ended":
            execute("DELETE FROM holds WHERE lease = ?", (lease.id,))
            execute("UPDATE usage SET ended = ? WHERE lease = ?", (self.wall, lease.id))

    def note_use(self, lease: Lease, seconds: float, busy_share: float) -> None:
        update = "UPDATE usage SET watched = watched + ?, busy = busy + ? WHERE lease = ?"
        self._connection.execute(update, (seconds, seconds * busy_share, lease.id))

    def usage(self, seconds: float) -> list[UserUsage]:
        return usage.by_user(self._connection, self.wall, seconds)

    def save(self) -> None:
        for lease in self._leases:
            if (text := msgspec.json.encode(lease).decode()) != self._before.get(lease.id):
                update = "UPDATE leases SET is_live = ?, record = ? WHERE id = ?"
                self._connection.execute(update, (lease.state != "ended", text, lease.id))
        if (text := msgspec.json.encode(self.host).decode()) != self._host_before:
            self._connection.execute("REPLACE INTO host VALUES (1, ?)", (text,))


class Store:
    def __init__(self, path: Path, may_create: bool = True) -> None:
        """A store that may not create its file reads a missing one as empty, and keeps nothing."""
        self.path, self._may_create = path, may_create

    def connect(self) -> sqlite3.Connection:
        """There is one for each transaction, so that threads and forks share nothing."""
        if not (self._may_create or os.path.lexists(self.path)):
            return sqlite3.connect(":memory:", isolation_level=None)
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        connection = sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None)
        if self.path.stat().st_mode & 0o077:  # The database tells who ran what.
            with contextlib.suppress(PermissionError):
                self.path.chmod(0o600)
        return connection

    @contextlib.contextmanager
    def transaction(self, is_thorough: bool = False) -> Iterator[Ledger]:
        """With `is_thorough`, first check every page, which takes longer as history grows."""
        try:
            with contextlib.closing(self.connect()) as connection:
                connection.execute("BEGIN IMMEDIATE")
                self._check(connection, is_thorough)
                ledger = Ledger(connection)
                yield ledger
                ledger.save()
                connection.execute("COMMIT")
        except stored.NewerFormat as error:
            raise HostUnavailable(str(error)) from None
        except (sqlite3.Error, msgspec.DecodeError, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # Higher bits give details.
            if code in _OUT_OF_REACH or isinstance(error, OSError):
                raise HostUnavailable(
                    f"The lease database {self.path} cannot be used: {error}.",
                    "Check its disk and its owner.",
                ) from error
            raise HostUnavailable(
                f"The lease database {self.path} is damaged ({error}), and was left as it is.",
                "Move it aside to start afresh. GPUs that are in use then show as used without a "
                "lease.",
            ) from error

    def last_event(self) -> int:
        with self.transaction() as ledger:
            return int(ledger.query("SELECT coalesce(max(id), 0) FROM events")[0][0])

    def events_after(self, number: int) -> list[tuple[int, int, int, str]]:
        """Return each one's id, its lease, that one's user, and what happened."""
        columns = "events.id, lease, uid, what FROM events JOIN leases ON leases.id = lease"
        with self.transaction() as ledger:
            return ledger.query(f"SELECT {columns} WHERE events.id > ? ORDER BY 1", number)

    def _check(self, connection: sqlite3.Connection, is_thorough: bool) -> None:
        version, application, tables = (
            connection.execute(query).fetchone()[0]
            for query in (
                "PRAGMA user_version",
                "PRAGMA application_id",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if (version, tables) == (0, 0):
            for statement in _SCHEMA:
                connection.execute(statement)
            return
        if version < 1 or application != _APPLICATION:
            raise sqlite3.DatabaseError("it is some other program's")
        migrations = stored.migrations_from(version, MIGRATIONS, self.path)
        if (is_thorough or migrations) and (
            found := connection.execute("PRAGMA quick_check(1)").fetchone()[0]
        ) != "ok":
            raise sqlite3.DatabaseError(found)
        for migrate in migrations:
            migrate(connection)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
