"""The store in a PostgreSQL database."""

import json
import os
import time
import weakref
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlsplit

from .. import _validate
from .._errors import StoreError
from .._runtime import forks
from .._storage.store import FORMAT, Row, Space
from .._storage.swapping import Answer, Swap, SwappingStore

_SET_UP_LOCK = 0x52747279  # "Rtry"
_MOST_CONNECTIONS = 4  # updates go in batches, so a few serve any number of calls
_SWEEP_EVERY = 256  # writes of rows that expire

# The function is the compare-and-set. A pooler would not let us prepare statements, but a function keeps its plans.
# A swap with no value only compares, and one with an empty value deletes. It returns the time, and the key and value
# of each row that was not as expected. Rows are locked in the order of their keys, so that batches can't deadlock.
_SCHEMA = f"""
CREATE TABLE retry_policy_format AS SELECT {FORMAT} AS version;
CREATE TABLE retry_policy_rows (
    space text COLLATE "C", key text COLLATE "C", due float8, expires float8, value text NOT NULL,
    PRIMARY KEY (space, key)
);
CREATE INDEX ON retry_policy_rows (expires) WHERE expires IS NOT NULL;
CREATE FUNCTION retry_policy_swap(request jsonb) RETURNS json AS $$
DECLARE
    in_space text := request ->> 'space';
    moment float8 := extract(epoch FROM clock_timestamp());
    misses json[] := ARRAY[]::json[];
    swap record;
    held text;
    ignored text;
BEGIN
    ignored := set_config('lock_timeout', request ->> 'patience', true);
    IF request -> 'durable' = 'false' THEN
        ignored := set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        ignored := set_config('synchronous_commit', 'local', true);
    END IF;
    FOR swap IN
        SELECT * FROM jsonb_to_recordset(request -> 'swaps')
        AS (key text, expected text, value text, due float8, ttl float8)
        ORDER BY key COLLATE "C"
    LOOP
        IF swap.value IS NULL THEN
            PERFORM WHERE swap.expected = coalesce((
                SELECT value FROM retry_policy_rows
                WHERE space = in_space AND key = swap.key AND (expires <= moment) IS NOT TRUE
            ), '');
        ELSIF swap.expected = '' THEN
            INSERT INTO retry_policy_rows AS stored VALUES (in_space, swap.key, swap.due, moment + swap.ttl, swap.value)
            ON CONFLICT (space, key) DO UPDATE SET due = swap.due, expires = moment + swap.ttl, value = swap.value
            WHERE stored.expires <= moment;
        ELSIF swap.value = '' THEN
            DELETE FROM retry_policy_rows
            WHERE space = in_space AND key = swap.key AND value = swap.expected AND (expires <= moment) IS NOT TRUE;
        ELSE
            UPDATE retry_policy_rows SET due = swap.due, expires = moment + swap.ttl, value = swap.value
            WHERE space = in_space AND key = swap.key AND value = swap.expected AND (expires <= moment) IS NOT TRUE;
        END IF;
        IF NOT FOUND THEN
            SELECT value INTO held FROM retry_policy_rows
            WHERE space = in_space AND key = swap.key AND (expires <= moment) IS NOT TRUE;
            misses := misses || json_build_array(swap.key, coalesce(held, ''));
        END IF;
    END LOOP;
    RETURN json_build_array(moment, misses);
END
$$ LANGUAGE plpgsql
"""
_NOW = "extract(epoch FROM statement_timestamp())::float8"
_SWEEP = f"""
DELETE FROM retry_policy_rows WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM retry_policy_rows WHERE expires <= {_NOW} LIMIT {4 * _SWEEP_EVERY} FOR UPDATE SKIP LOCKED
)) RETURNING 1
"""


class PostgresStore(SwappingStore):
    """A PostgreSQL database that many machines share. Needs the `postgres` extra.

    It creates its tables on first use, and works behind a transaction pooler such as PgBouncer.

    Args:
        url: A `postgresql://` URL, or any other connection string that libpq takes.
        timeout: How long to wait for a connection, or for a lock.
    """

    def __init__(self, url: str, *, timeout: float | timedelta = 5) -> None:
        try:
            import psycopg
            import psycopg_pool  # noqa: F401
        except ImportError as error:
            raise ImportError("PostgresStore needs psycopg: install retry-policy with the `postgres` extra") from error

        super().__init__(timeout)
        scheme, separator, rest = _validate.text("url", url).strip().partition("://")
        url = f"{scheme.lower().partition('+')[0]}://{rest}" if separator else scheme  # as SQLAlchemy's have a driver
        try:
            if separator and (rest.count("@") > 1 or "@" in urlsplit(url).path):
                raise ValueError  # part of the password would be taken for the host, and printed
            where = psycopg.conninfo.conninfo_to_dict(url)
        except (ValueError, psycopg.Error):
            raise ValueError(
                "url must look like postgresql://[user:password@]host:port/database, with the password "
                "percent-encoded, and only options that libpq knows"
            ) from None
        self.address = f"postgresql://{where.get('host', '')}:{where.get('port', 5432)}/{where.get('dbname', '')}"
        seconds = max(round(self._timeout), 1)
        waits = {"connect_timeout": seconds, "tcp_user_timeout": 1000 * seconds, "keepalives_idle": seconds}
        self._settings: dict[str, Any] = {**waits, **where, "autocommit": True, "prepare_threshold": None}
        # By process. A forked child must neither use nor close what it has inherited.
        self._pools: dict[int, Any] = {}
        self._connecting = forks.lock()  # a child that is forked while libpq connects may never connect
        weakref.finalize(self, _close, self._pools)
        self._until_sweep = 0

    def _swap(self, space: Space, swaps: list[Swap]) -> tuple[float, list[Answer]]:
        rows = [_as_json(swap) for swap in swaps]
        self._until_sweep -= sum(bool(row.get("ttl")) for row in rows)
        if self._until_sweep < 0:
            self._until_sweep = _SWEEP_EVERY
            self._query(_SWEEP)
        request = {"space": _name(space), "durable": space.durable, "patience": f"{self._timeout}s", "swaps": rows}
        now, misses = self._query("SELECT retry_policy_swap(%s)", json.dumps(request))[0][0]
        held = dict(misses)
        return now, [held.get(swap.key) for swap in swaps]

    def _ask_the_time(self) -> float:
        now, version = self._query(f"SELECT {_NOW}, max(version) FROM retry_policy_format")[0]
        self._check_format(version)
        return float(now)

    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        self.now()
        query = (
            "SELECT key, coalesce(due, 0) FROM retry_policy_rows WHERE space = %s AND key > %s ORDER BY key LIMIT %s"
        )
        return self._query(query, _name(space), after, limit)

    def count(self, space: Space) -> int:
        self.now()
        query = "SELECT count(*) FROM retry_policy_rows WHERE space = %s AND due < 'infinity'"
        return int(self._query(query, _name(space))[0][0])

    def close(self) -> None:
        _close(self._pools)

    def _query(self, query: str, *values: object) -> list[Any]:
        """Each query is safe to send again: one that went through finds that its rows have changed."""
        import psycopg
        from psycopg_pool import PoolClosed

        give_up, reconnected = time.monotonic() + self._timeout, False
        while True:
            pool = self._pools.get(os.getpid())
            try:
                return _fetch(pool or self._open(), query, values)
            except psycopg.Error as error:
                # The database may default to a stricter isolation, or another thread may have closed the pool.
                may_pass = (error.sqlstate or "").startswith("40") or isinstance(error, PoolClosed)
                is_broken = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08")[:2] in ("08", "57")
                if pool is not None and is_broken and not may_pass:  # after a restart, so are all the others
                    self.close()
                    may_pass, reconnected = not reconnected, True
                if not may_pass or time.monotonic() > give_up:
                    raise StoreError(f"{self!r} can't be used: {type(error).__name__}: {_first_line(error)}") from None

    def _open(self) -> Any:
        import psycopg

        with self._connecting:
            if (pool := self._pools.get(process := os.getpid())) is None:
                # Not through the pool, which would hide a bad password behind its timeout.
                with psycopg.connect(**self._settings) as db:
                    _set_up(db)
                self._pools[process] = pool = _new_pool(self._settings, self._timeout, self._connecting)
            return pool


def _new_pool(settings: dict[str, Any], timeout: float, connecting: AbstractContextManager[Any]) -> Any:
    import psycopg
    import psycopg_pool

    class Connection(psycopg.Connection[Any]):
        """The pool connects in a thread of its own, which must hold forks back too."""

        @classmethod
        def connect(cls, *args: Any, **kwargs: Any) -> Any:
            with connecting:
                return super().connect(*args, **kwargs)

    class Pool(psycopg_pool.ConnectionPool[Any]):
        """The store closes it. One that is left at exit, or inherited, must not wait for threads that are gone."""

        def __del__(self) -> None:
            pass

    sizes: Any = {"min_size": 1, "max_size": _MOST_CONNECTIONS, "num_workers": 1}
    return Pool(connection_class=Connection, kwargs=settings, timeout=timeout, open=True, **sizes)


def _fetch(pool: Any, query: str, values: tuple[object, ...]) -> list[Any]:
    db = pool.getconn()
    try:
        return db.execute(query, values).fetchall()  # type: ignore[no-any-return]
    finally:
        pool.putconn(db)


def _set_up(db: Any) -> None:
    def exists() -> bool:
        query = "SELECT FROM pg_tables WHERE tablename = %s AND schemaname = ANY (current_schemas(false))"
        return bool(db.execute(query, ["retry_policy_format"]).rowcount)

    if not exists():
        with db.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # to see what the lock's last holder made
            db.execute(f"SELECT pg_advisory_xact_lock({_SET_UP_LOCK})")
            if not exists():
                db.execute(_SCHEMA)


def _as_json(swap: Swap) -> dict[str, Any]:
    fields = {"key": swap.key, "expected": swap.expected}
    if isinstance(row := swap.change, Row):
        due = repr(row.due or 0.0)  # as text, since JSON has no infinity
        return fields | {"value": row.value, "due": due, "ttl": row.ttl or None}
    return fields if swap.after == swap.expected else fields | {"value": ""}


def _name(space: Space) -> str:
    return quote(space.name, safe="/")  # PostgreSQL's text can't hold a zero


def _first_line(error: Exception) -> str:
    """The rest may quote the row."""
    return str(error).partition("\n")[0]


def _close(pools: dict[int, Any]) -> None:
    if (pool := pools.pop(os.getpid(), None)) is not None:
        pool.close(timeout=0.1)
