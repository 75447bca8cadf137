"""The store in a SQLite file."""

import functools
import math
import os
import random
import sqlite3
import sysconfig
import time
import weakref
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from .. import _validate
from .._errors import StoreError
from .._runtime import forks
from .._storage.store import FORMAT, KEEP, Row, Space, Step, Store, T

_APPLICATION_ID = 0x52747279  # "Rtry"
_SCHEMA = (
    "CREATE TABLE rows (space TEXT NOT NULL, key TEXT NOT NULL, due REAL, expires REAL, value TEXT NOT NULL,"
    " PRIMARY KEY (space, key)) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_SWEEP_EVERY = 256  # writes
_SWEEP_ROWS = 1024
_PAGE, _CHECKPOINT_EVERY = 4096, 800  # bytes, and pages
# A connection closes only once its statements are freed. Free-threaded Python leaves each to its own thread.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128


class SQLiteStore(Store):
    """A file that the processes of one machine share. It is created on first use, private to its owner.

    Args:
        path: The file, on a local disk.
        timeout: How long to wait for another process's lock.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: float | timedelta = 10) -> None:
        if not isinstance(path, str | os.PathLike):
            raise _validate.wrong_type("path", "a path", path)
        if "://" in (name := _validate.text("path", os.fspath(path))) or name == ":memory:":
            raise ValueError(
                "path must name a file: for a URL use PostgresStore or RedisStore, and for tests MemoryStore"
            )
        self.address = os.path.realpath(os.path.expanduser(name))
        self._timeout = _validate.period("timeout", timeout)
        self._connections: dict[bool, sqlite3.Connection] = {}
        # SQLite's locks are not inherited, but its record of them is, so no connection may be open across a fork.
        self._lock = forks.lock(before_fork=functools.partial(_close, self._connections))
        weakref.finalize(self, _close, self._connections).atexit = False
        self._writes = 0
        self._until_checkpoint = random.SystemRandom().randrange(_CHECKPOINT_EVERY)  # brief processes do their share
        self._swept_to = ("", "")

    def update_many(self, space: Space, steps: Mapping[str, Step[Any]]) -> Mapping[str, Any]:
        def change(db: sqlite3.Connection) -> Mapping[str, Any]:
            if self._until_checkpoint <= 0:
                self._checkpoint()
            if space.indexed and len(steps) == 1:  # most of a queue's keys are new, and then one statement is enough
                ((key, step),) = steps.items()
                row, result = step(None, time.time())
                if type(row) is Row and self._write(db, "INSERT OR IGNORE", space, key, row):
                    return {key: result}
            db.execute("BEGIN IMMEDIATE")
            results = {key: self._update(db, space, key, step) for key, step in steps.items()}
            db.execute("COMMIT")
            return results

        return self._run(space, change)

    def _update(self, db: sqlite3.Connection, space: Space, key: str, step: Step[T]) -> T:
        old = db.execute("SELECT value, expires FROM rows WHERE space = ? AND key = ?", (space.name, key)).fetchone()
        now = time.time()
        row, result = step(old[0] if old and (old[1] is None or old[1] > now) else None, now)
        if row is None:
            db.execute("DELETE FROM rows WHERE space = ? AND key = ?", (space.name, key))
            self._until_checkpoint -= 1
        elif row is not KEEP:
            self._write(db, "REPLACE", space, key, row)
            if row.ttl:
                self._sweep(db, now)
        return result

    def _write(self, db: sqlite3.Connection, verb: str, space: Space, key: str, row: Row) -> bool:
        self._until_checkpoint -= 1 + len(row.value) // _PAGE
        values = space.name, key, row.due, row.ttl and time.time() + row.ttl, row.value
        return bool(db.execute(f"{verb} INTO rows VALUES (?, ?, ?, ?, ?)", values).rowcount)

    def _checkpoint(self) -> None:
        """Move the log into the file, while a second connection holds the write lock.

        SQLite's own checkpoints run beside other writers, and before 3.51.3 that race could lose a commit.
        """
        lock, synced = (self._connections.get(durable) or self._connect(durable) for durable in (False, True))
        lock.execute("BEGIN IMMEDIATE")
        try:
            self._until_checkpoint = _CHECKPOINT_EVERY
            synced.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            lock.rollback()

    def _sweep(self, db: sqlite3.Connection, now: float) -> None:
        """Now and then, clear expired rows from the next stretch of the table. An index would slow every write."""
        self._writes += 1
        if self._writes % _SWEEP_EVERY == 1:
            query = "SELECT space, key, expires FROM rows WHERE (space, key) > (?, ?) ORDER BY space, key LIMIT ?"
            rows = db.execute(query, (*self._swept_to, _SWEEP_ROWS)).fetchall()
            self._swept_to = rows[-1][:2] if len(rows) == _SWEEP_ROWS else ("", "")
            expired = [row[:2] for row in rows if row[2] and row[2] <= now]
            db.executemany("DELETE FROM rows WHERE space = ? AND key = ?", expired)

    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        query = "SELECT key, coalesce(due, 0) FROM rows WHERE space = ? AND key > ? ORDER BY key LIMIT ?"
        return self._run(space, lambda db: db.execute(query, (space.name, after, limit)).fetchall())

    def count(self, space: Space) -> int:
        query = "SELECT count(*) FROM rows WHERE space = ? AND due < ?"
        return int(self._run(space, lambda db: db.execute(query, (space.name, math.inf)).fetchone()[0]))

    def now(self) -> float:
        return time.time()

    def close(self) -> None:
        with self._lock:
            _close(self._connections)

    def _run(self, space: Space, work: Callable[[sqlite3.Connection], T]) -> T:
        give_up, pause = time.monotonic() + self._timeout, 0.0001
        while True:
            try:
                with self._lock:
                    db = self._connections.get(space.durable) or self._connect(space.durable)
                    try:
                        return work(db)
                    except BaseException:
                        db.rollback()
                        raise
            except (sqlite3.Error, OSError) as error:
                busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > give_up:
                    raise StoreError(f"{self!r} can't be used: {error}") from error
            # SQLite's own busy handler backs off to 100 ms, and would hold our lock while it sleeps.
            time.sleep(pause)
            pause = min(2 * pause, 0.004)

    def _connect(self, durable: bool) -> sqlite3.Connection:
        try:
            # Only a new file is opened here: closing a descriptor drops every lock that the process has on it.
            os.close(os.open(self.address, os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            pass
        db = sqlite3.connect(
            self.address, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=_CACHED_STATEMENTS
        )
        try:
            db.text_factory = lambda raw: raw.decode(errors="replace")  # a damaged row must not block the rest
            if not self._is_store(db):
                db.execute("BEGIN IMMEDIATE")
                if not self._is_store(db):
                    os.chmod(self.address, 0o600)
                    for statement in _SCHEMA:
                        db.execute(statement)
                db.execute("COMMIT")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            db.execute("PRAGMA fullfsync = ON")  # a plain fsync on macOS leaves the data in the drive's cache
            db.execute("PRAGMA wal_autocheckpoint = 0")
        except BaseException:
            db.close()
            raise
        self._connections[durable] = db
        return db

    def _is_store(self, db: sqlite3.Connection) -> bool:
        """False for an empty database. Anyone else's is refused untouched."""
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = db.execute(query).fetchone()
        if application != _APPLICATION_ID and (application or tables):
            raise StoreError(f"{self!r} is another program's database, not a retry-policy store")
        self._check_format(version)
        return bool(application)


def _close(connections: dict[bool, sqlite3.Connection]) -> None:
    while connections:
        connections.popitem()[1].close()
