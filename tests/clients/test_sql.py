"""SQL clients, against real PostgreSQL and MySQL servers."""

import asyncio
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import asyncpg
import psycopg
import psycopg2.pool
import pytest

from retry_policy import TRANSACTION_CONFLICT, TRANSIENT, current_key, failure_of, fixed, random_key, retry_policy
from tests.clients import sql
from tests.support.lossy_proxy import LossyProxy
from tests.support.outcomes import outcome
from tests.support.script import caught
from tests.support.servers import eventually

BARE = retry_policy(backoff=fixed(0))
tables = (f"table_{number}" for number in itertools.count())


@pytest.fixture(params=[*sql.POSTGRES, sql.pymysql], ids=lambda client: client.__name__)
def db(request):
    is_mysql = request.param is sql.pymysql
    port, table = request.getfixturevalue("mysql" if is_mysql else "postgres"), next(tables)
    admin = functools.partial(sql.pymysql if is_mysql else sql.psycopg, port)
    admin(f"create table {table} (id int primary key, n int)", f"insert into {table} values (1, 0), (2, 0)")
    return SimpleNamespace(
        run=request.param,
        port=port,
        table=table,
        admin=admin,
        is_mysql=is_mysql,
        add=lambda row: f"update {table} set n = n + 1 where id = {row}",
        counts=lambda: [n for (n,) in admin(f"select n from {table} order by id")],
    )


def test_refused(db, closed_port):
    assert outcome(db.run, closed_port, db.add(1)) == "retried"


def test_a_refusal_does_not_prove_that_the_function_did_nothing(db, closed_port):
    assert outcome(db.run, closed_port, "select 1", idempotent=False) == "unsafe"
    named = type(caught(db.run, closed_port))
    assert outcome(db.run, closed_port, "select 1", idempotent=False, retry_on=named) == "retried"


def test_a_bad_password_and_bad_statements(db):
    assert outcome(lambda: db.run(db.port, "select 1", password="wrong")) == "final"
    for statement in ("selec 1", "select * from missing", f"insert into {db.table} values (1, 0)"):
        assert outcome(db.run, db.port, statement) == "final"


def test_a_write_whose_reply_is_lost_is_not_doubled(db):
    with LossyProxy(db.port, b"update") as proxy:
        assert failure_of(caught(BARE.call, db.run, proxy.port, db.add(1))).reason == "unsafe"
    assert db.counts() == [1, 0]


def test_nor_is_one_whose_commit_is(db):
    with LossyProxy(db.port, b"commit;") as proxy:
        options = {"retry_on": [TRANSIENT, TRANSACTION_CONFLICT]}
        assert outcome(db.run, proxy.port, "begin", db.add(1), "commit;", **options) == "unsafe"
    assert db.counts() == [1, 0]


def test_a_read_whose_reply_is_lost_is_retried(db):
    with LossyProxy(db.port, b"count(*)") as proxy:
        BARE.call(db.run, proxy.port, f"select count(*) from {db.table}")
        assert not proxy.armed


@pytest.mark.parametrize("db", [sql.asyncpg, sql.pymysql], indirect=True)
def test_a_write_that_times_out_is_not_doubled(db):
    with LossyProxy(db.port, b"update", hang=True) as proxy:
        assert outcome(lambda: db.run(proxy.port, db.add(1), timeout=1)) == "unsafe"
    assert db.counts() == [1, 0]


@pytest.mark.parametrize("db", [sql.asyncpg, sql.psycopg_async], indirect=True)
@pytest.mark.parametrize(("verb", "expected"), [("select", "retried"), ("update", "unsafe")])
def test_a_timeout_from_outside_the_client(db, verb, expected):
    start = f"select n from {db.table}" if verb == "select" else f"update {db.table} set n = 1"

    async def send():
        connect = asyncpg.connect if db.run is sql.asyncpg else psycopg.AsyncConnection.connect
        connection = await connect(sql.postgres_url(db.port))
        try:
            await asyncio.wait_for(connection.execute(f"{start} where pg_sleep(9) is null"), 0.1)
        finally:
            await connection.close()

    assert outcome(lambda: asyncio.run(send())) == expected


@pytest.mark.parametrize(("verb", "expected"), [("select", "retried"), ("update", "unsafe")])
def test_killed_in_the_middle_of_a_statement(db, verb, expected):
    sleep = "sleep(9) = 1" if db.is_mysql else "pg_sleep(9) is null"
    start = f"select n from {db.table}" if verb == "select" else f"update {db.table} set n = 1"
    statements = iter([statement := f"{start} where {sleep}", "select 1"])
    running = "select id from information_schema.processlist where info"
    running = running if db.is_mysql else "select pid from pg_stat_activity where query"
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(outcome, lambda: db.run(db.port, next(statements)))
        ((session,),) = eventually(lambda: db.admin(f"{running} = '{statement}'"))
        db.admin(f"kill {session}" if db.is_mysql else f"select pg_terminate_backend({session})")
        assert found.result() == expected


@pytest.mark.parametrize("opted_in", [False, True])
def test_a_deadlock(db, opted_in):
    attempts, gate = [], threading.Barrier(2)
    policy = BARE.replace(retry_on=[TRANSIENT, TRANSACTION_CONFLICT], idempotent=False) if opted_in else BARE
    pause = "select sleep(1)" if db.is_mysql else "select pg_sleep(1)"

    def both(first, second):
        gate.wait()
        transaction = policy.replace(on_attempt=attempts.append)(db.run)
        transaction(db.port, "begin", db.add(first), pause, db.add(second), "commit")

    with ThreadPoolExecutor(2) as pool:
        failures = list(filter(None, [each.exception() for each in (pool.submit(both, 1, 2), pool.submit(both, 2, 1))]))
    assert len(attempts) == (3 if opted_in else 2)
    assert (len(failures), db.counts()) == ((0, [2, 2]) if opted_in else (1, [1, 1]))
    assert all("TRANSACTION_CONFLICT" in " ".join(error.__notes__) for error in failures)


def test_a_pool_with_no_connection_free(postgres):
    import psycopg_pool
    import sqlalchemy

    engine = sqlalchemy.create_engine(sql.engine(postgres).url, pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        assert outcome(engine.connect) == "retried"
    engine.dispose()
    with psycopg_pool.ConnectionPool(sql.postgres_url(postgres), min_size=1, open=True) as pool, pool.connection():
        assert outcome(pool.getconn, 0.01) == "retried"
    assert outcome(psycopg2.pool.SimpleConnectionPool(0, 0, sql.postgres_url(postgres)).getconn) == "retried"


@pytest.mark.parametrize("client", sql.POSTGRES)
@pytest.mark.parametrize(
    ("code", "bare", "opted_in"),
    [
        *[(code, "final", "retried") for code in ("40001", "40P01", "55P03")],
        *[(code, "retried", "retried") for code in ("53300", "57P03")],
        *[(code, "unsafe", "unsafe") for code in ("08007", "40003")],
        ("22012", "final", "final"),
    ],
)
def test_sqlstates(client, code, bare, opted_in, postgres):
    statement = f"do $$ begin raise sqlstate '{code}'; end $$"
    assert outcome(client, postgres, statement) == bare
    assert outcome(client, postgres, statement, retry_on=[TRANSIENT, TRANSACTION_CONFLICT]) == opted_in


def test_the_calls_key_does_not_vouch_for_a_statement(db):
    with LossyProxy(db.port, b"update") as proxy:
        keyed = {"idempotency_key": random_key}
        assert outcome(lambda: current_key() and db.run(proxy.port, db.add(1)), **keyed) == "unsafe"
    assert db.counts() == [1, 0]


@pytest.mark.parametrize("db", [sql.sqlalchemy], indirect=True)
@pytest.mark.parametrize("reload", [lambda session, row: row.n, lambda session, row: session.refresh(row)])
def test_an_orms_reload_after_a_commit_is_no_harmless_read(db, reload):
    from sqlalchemy import Column, Integer, orm

    class Row(orm.declarative_base()):
        __tablename__ = db.table
        id, n = Column(Integer, primary_key=True), Column(Integer)

    def create(port):
        with orm.Session(sql.engine(port, "READ COMMITTED")) as session:
            session.add(row := Row(id=len(db.counts()) + 1, n=7))
            session.commit()
            reload(session, row)

    with LossyProxy(db.port, f"SELECT {db.table}".encode()) as proxy:
        assert outcome(create, proxy.port) == "unsafe"
    assert db.counts() == [0, 0, 7]


def in_psycopg2s_block(port, statement):
    with psycopg2.connect(sql.postgres_url(port)) as connection:
        connection.cursor().execute(statement)


def in_asyncpgs_block(port, statement):
    async def main():
        connection = await asyncpg.connect(sql.postgres_url(port))
        async with connection.transaction():
            await connection.execute(statement)
        await connection.close()

    asyncio.run(main())


@pytest.mark.parametrize("db", [sql.psycopg], indirect=True)
@pytest.mark.parametrize("block", [in_psycopg2s_block, in_asyncpgs_block])
def test_an_error_on_leaving_a_block_does_not_hide_the_real_one(db, block):
    for statement, expected in ((f"select n from {db.table}", "retried"), (db.add(1), "unsafe")):
        with LossyProxy(db.port, db.table.encode()) as proxy:
            assert outcome(block, proxy.port, statement) == expected
