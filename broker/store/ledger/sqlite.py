"""The ledger of one host, in an SQLite file.

1. All I/O is on a thread of its own. A batch is one transaction, and so one sync to disk.
2. No connection is open across a `fork`. A child would believe that it held its parent's locks, and
   could write to a log that the parent has deleted.
3. A file that is not a ledger of this version is never changed.
"""

import asyncio
import logging
import os
import sqlite3
import time
from _thread import RLock  # gevent leaves this one alone, and the thread is a native one.
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from broker.store.errors import Incompatible, Indeterminate, StoreFault, Unavailable
from broker.store.ledger.protocol import LedgerFull, Stored, Write, Written
from broker.store.protocol import StoreHealth

T = TypeVar("T")

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"once")
WAIT_FOR_LOCK = 5.0

_log = logging.getLogger("broker")
_SWEEP_AT_LEAST = 100
_SCHEMA = (
    # `due` is null once a record is finished, and `expires` until then. Times are in seconds.
    """CREATE TABLE records (
        key TEXT PRIMARY KEY, stamp TEXT NOT NULL, value TEXT NOT NULL, at REAL NOT NULL,
        group_name TEXT NOT NULL, due REAL, expires REAL)""",
    "CREATE INDEX open_records ON records (group_name, due) WHERE due IS NOT NULL",
    "CREATE INDEX finished_records ON records (expires) WHERE expires IS NOT NULL",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_SELECT = "SELECT key, stamp, value, at FROM records WHERE (expires IS NULL OR expires > ?) AND "
_UPSERT = """INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET
    stamp = ?2, value = ?3, at = ?4, group_name = ?5, due = ?6, expires = ?7"""
_COUNT = "SELECT count(*) FROM records WHERE group_name = ? AND due IS NOT NULL"
_SWEEP = "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires <= ? LIMIT ?)"
_FAULTS: dict[int, Callable[[], StoreFault]] = {
    sqlite3.SQLITE_BUSY: partial(Unavailable, "once.file is locked by another process"),
    sqlite3.SQLITE_FULL: partial(Unavailable, "the disk of once.file is full"),
    sqlite3.SQLITE_CANTOPEN: partial(Unavailable, "once.file cannot be opened or created"),
    sqlite3.SQLITE_READONLY: partial(Unavailable, "once.file or its folder is read-only"),
    sqlite3.SQLITE_CORRUPT: partial(Incompatible, "once.file is corrupt; restore it"),
    sqlite3.SQLITE_NOTADB: partial(Incompatible, "once.file is corrupt, or is no ledger"),
}

_in_use = RLock()
_connections: dict[object, sqlite3.Connection] = {}


def _before_fork() -> None:
    _in_use.acquire()
    while _connections:
        _connections.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_in_use.release,
        after_in_child=_in_use._at_fork_reinit,  # type: ignore[attr-defined]
    )


class SqliteLedger:
    is_remote = False

    def __init__(self, path: Path, max_open: int) -> None:
        self._path, self._max_open = path, max_open
        self._thread = ThreadPoolExecutor(1, "broker-ledger")
        self._inode = 0
        self._health = StoreHealth("unknown")
        self._is_open = self._is_closed = False

    def reach(self) -> StoreHealth:
        return self._health

    async def write(self, writes: list[Write]) -> Sequence[Written]:
        return await self._run(partial(self._write, writes))

    async def read(self, keys: list[str]) -> Sequence[Stored | None]:
        return await self._run(lambda db: [_get(db, key, time.time()) for key in keys])

    async def due(self, groups: Sequence[str], limit: int) -> list[Stored]:
        def select(db: sqlite3.Connection) -> list[Stored]:
            now, where = time.time(), "group_name = ? AND due <= ? ORDER BY due LIMIT ?"
            return [row for each in groups for row in _select(db, now, where, each, now, limit)]

        return await self._run(select)

    async def open_records(self) -> list[Stored]:
        where = "due IS NOT NULL ORDER BY group_name, due"
        return await self._run(lambda db: _select(db, time.time(), where))

    async def find(self, prefix: str) -> list[Stored]:
        where = "key >= ? AND key < ?"
        return await self._run(lambda db: _select(db, time.time(), where, prefix, f"{prefix}~"))

    async def risks(self) -> list[str]:
        return []

    async def close(self) -> None:
        was_open, self._is_closed, self._is_open = self._is_open, True, False
        if was_open:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if self._is_closed:
            raise Unavailable("the broker is closed")
        self._is_open = True
        try:
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(self._thread, self._on_thread, work)
        except StoreFault as fault:
            self._health = StoreHealth("unreachable", fault.failure.detail.partition(": ")[2])
            raise
        self._health = StoreHealth("ok")
        return result

    def _on_thread(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with _in_use:
            try:
                return work(self._connection())
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0)
                name = getattr(error, "sqlite_errorname", type(error).__name__)
                fault = _FAULTS.get(code & 0xFF, partial(Indeterminate, f"SQLite gave {name}"))()
            self._disconnect()  # This also rolls back.
        raise fault

    def _disconnect(self) -> None:
        with _in_use:
            if (db := _connections.pop(self, None)) is not None:
                db.close()

    def _connection(self) -> sqlite3.Connection:
        if self._inode and self._inode != (inode := _inode_of(self._path)):
            self._disconnect()
            if inode < 0:  # A new, empty ledger would let every write be sent again.
                raise Incompatible(
                    "once.file has been deleted; restore it, or restart to begin anew"
                )
            # As by a restore. Other processes are using the new one.
            _log.warning(
                "once.file has been replaced; ids that the new one lacks can be sent again"
            )
        if (db := _connections.get(self)) is None:
            db = _connections[self] = sqlite3.connect(
                self._path, timeout=WAIT_FOR_LOCK, isolation_level=None, check_same_thread=False
            )
            try:
                _set_up(db, self._path)
            except StoreFault:
                self._disconnect()
                raise
            self._inode = _inode_of(self._path)
        return db

    def _write(self, writes: list[Write], db: sqlite3.Connection) -> list[Written]:
        db.execute("BEGIN IMMEDIATE")
        now, counts = time.time(), dict[str, int]()
        results = [self._apply(db, write, now, counts) for write in writes]
        db.execute(_SWEEP, (now, _SWEEP_AT_LEAST + 2 * len(writes)))
        db.execute("COMMIT")
        return results

    def _apply(
        self, db: sqlite3.Connection, write: Write, now: float, counts: dict[str, int]
    ) -> Written:
        group, was_open = write.group, False
        for key in write.keys:
            row = db.execute("SELECT stamp, due, expires FROM records WHERE key = ?", (key,))
            stamp, due, expires = row.fetchone() or ("", None, now)
            if (expires is None or expires > now) and not write.may_replace(stamp):
                return _select(db, now, "key = ?", key)[0]
            was_open |= due is not None and key == write.keys[0]
        if write.is_open and not was_open:
            if group not in counts:
                counts[group] = db.execute(_COUNT, (group,)).fetchone()[0]
            if counts[group] >= self._max_open:
                return LedgerFull()
        if group in counts:
            counts[group] += write.is_open - was_open
        moment = now + write.milliseconds / 1000
        due, expires = (moment, None) if write.is_open else (None, moment)
        for key in write.keys:
            db.execute(_UPSERT, (key, write.stamp, write.value, now, group, due, expires))
            due = None
        return now


def _select(db: sqlite3.Connection, now: float, where: str, *values: object) -> list[Stored]:
    rows = db.execute(_SELECT + where, (now, *values))
    return [Stored(key, stamp, value, at, now) for key, stamp, value, at in rows]


def _get(db: sqlite3.Connection, key: str, now: float) -> Stored | None:
    return next(iter(_select(db, now, "key = ?", key)), None)


def _inode_of(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return -1


def _set_up(db: sqlite3.Connection, path: Path) -> None:
    is_new = _check_format(db)
    if is_new:
        with suppress(OSError):  # Another user's process has just made it, and does the same.
            path.chmod(path.stat().st_mode & 0o770)
    give_up_at = time.monotonic() + WAIT_FOR_LOCK
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # Here SQLite does not wait for a lock, as when several processes make the file.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.005)
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")
    if is_new:
        db.execute("BEGIN IMMEDIATE")
        for statement in _SCHEMA if _check_format(db) else ():
            db.execute(statement)
        db.execute("COMMIT")


def _check_format(db: sqlite3.Connection) -> bool:
    """Whether the file is empty."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application, version, tables) == (0, 0, 0):
        return True
    if application != APPLICATION_ID:
        raise Incompatible("once.file is another program's database; give the ledger its own file")
    if version != FORMAT:
        raise Incompatible("once.file is in a newer format; upgrade call-broker")
    return False
