import asyncio
import contextlib
import os
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_policy import CircuitBreaker, Ledger, PendingQueue, RateLimiter, RetryPolicyError, StoreError, retry_policy
from retry_policy._guards import state
from retry_policy._storage.store import Row, Space
from retry_policy.stores import SQLiteStore
from tests.support.script import Script, caught
from tests.support.servers import eventually

sent = []


def send(body="x"):
    sent.append(body)


def refusal(path, **options):
    sent.clear()
    with SQLiteStore(path, **options) as store:
        error = caught(retry_policy(pending=PendingQueue(store)).call, send)
    assert (type(error), sent) == (StoreError, [])
    return str(error)


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_the_files_are_private(tmp_path):
    (tmp_path / "empty.db").touch(0o644)
    for name in ("new.db", "empty.db"):
        with SQLiteStore(tmp_path / name) as store:
            retry_policy(pending=PendingQueue(store)).call(send)
            assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob(name + "*")} == {0o600}


def test_other_files_are_refused_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("some notes " * 50)
    sql(tmp_path / "app.db", "CREATE TABLE users (id)")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert "not a database" in refusal(tmp_path / "notes.txt")
    assert "another program's database" in refusal(tmp_path / "app.db")
    assert "No such file" in refusal(tmp_path / "missing" / "store.db")
    assert "unable to open" in refusal(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_newer_format_is_refused(tmp_path):
    with SQLiteStore(path := tmp_path / "store.db") as store:
        len(PendingQueue(store))
    sql(path, "PRAGMA user_version = 2")
    assert "format 2, newer than this release's 1" in refusal(path)


@pytest.mark.parametrize("path", [":memory:", "", "redis://:hunter2@host", 3])
def test_bad_paths(path):
    assert "path must" in (message := str(caught(SQLiteStore, path)))
    assert "hunter2" not in message


def test_a_full_disk_refuses_the_call_and_keeps_the_rest(tmp_path):
    with SQLiteStore(tmp_path / "store.db") as store:
        policy = retry_policy(pending=(queue := PendingQueue(store)), breaker=CircuitBreaker())
        policy.breaker.trip(), caught(policy.call, send, "first"), policy.breaker.reset(), sent.clear()
        store._connections[True].execute("PRAGMA max_page_count = 8")
        with pytest.raises(StoreError, match="disk is full"):
            policy.call(send, "x" * 100_000)
        queue.requeue(queue.list()[0].id)
        assert (queue.replay().sent, sent) == (1, ["first"])


def test_a_read_only_folder(tmp_path):
    program = """
import os
from retry_policy import PendingQueue
from retry_policy.stores import SQLiteStore
store = SQLiteStore("store.db")
store.address = "store.db"
os.geteuid() or os.seteuid(65534)
try:
    len(PendingQueue(store))
except Exception as error:
    print(type(error).__name__, error)
"""
    tmp_path.chmod(0o555)
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stdout
    assert output.startswith("StoreError")
    assert "Permission denied" in output


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield db


def test_closing_leaves_open_nothing_that_another_thread_has_used(tmp_path):
    store, log = SQLiteStore(tmp_path / "store.db"), tmp_path / "store.db-wal"
    with ThreadPoolExecutor(1) as thread:
        thread.submit(store.update, Space("notes"), "key", lambda value, now: (Row("text"), None)).result()
        assert log.exists()
        store.close()
        assert not log.exists()  # the last connection removes it


def test_a_lock_that_is_never_released(tmp_path):
    with locked(path := tmp_path / "store.db"):
        assert "locked" in refusal(path, timeout=0.02)


def test_the_loop_runs_while_the_store_is_locked(tmp_path):
    async def main():
        with locked(store.address):
            task = asyncio.create_task(retry_policy(pending=PendingQueue(store)).acall(send))
            for _ in range(20):
                await asyncio.sleep(0.001)
            assert not task.done()
        await task

    with SQLiteStore(tmp_path / "store.db", timeout=100) as store:
        asyncio.run(main())


def test_guards_carry_on_alone_and_come_back(tmp_path, caplog, monkeypatch, fake_clock):
    monkeypatch.setattr(state, "_STORE_RETRY", 0)
    caplog.set_level("INFO")
    with SQLiteStore(tmp_path / "store.db", timeout=0.001) as store:
        shared = {"name": "api", "store": store}
        policy = retry_policy(
            limiter=RateLimiter(41, per=40, **shared), breaker=CircuitBreaker(1, **shared), max_tries=1
        )
        policy.call(int)
        with locked(store.address):
            assert policy.call(fake_clock.monotonic) == pytest.approx(1)
            caught(policy.call, Script(TimeoutError))
            assert policy.breaker.state == "open"
        assert eventually(lambda: policy.breaker.state == "closed" and "is shared again" in caplog.text)
    assert "carries on in this process alone" in caplog.text


def test_expired_rows_are_cleared_out(tmp_path):
    with SQLiteStore(tmp_path / "store.db") as store:
        for _ in range(3000):
            store.update(Space("s"), os.urandom(8).hex(), lambda value, now: (Row("x", ttl=1e-6), None))
        assert store._connections[False].execute("SELECT count(*) FROM rows").fetchone()[0] < 300


def test_a_task_cancelled_on_its_way_to_the_store_leaves_nothing_held(tmp_path, fake_clock):
    async def cancel(work):
        with locked(store.address):
            task = asyncio.ensure_future(work)
            await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])

    def works(policy):
        with contextlib.suppress(RetryPolicyError):
            return policy.call(int) == 0

    with SQLiteStore(tmp_path / "store.db", timeout=100) as store:
        breaker = CircuitBreaker(name="api", store=store)
        breaker.trip(), fake_clock.advance(30)
        once = {"ledger": Ledger(store), "idempotency_key": lambda call: "k"}
        for policy in (retry_policy(breaker=breaker), retry_policy(**once)):
            asyncio.run(cancel(policy.acall(int)))
            assert any(works(policy) for _ in range(100_000))


def test_commits_reach_the_disk_and_the_log_stays_small(tmp_path):
    with SQLiteStore(tmp_path / "store.db") as store:
        for number in range(400):
            store.update(Space("s", durable=True), str(number), lambda value, now: (Row("x" * 100_000), None))
        settings = "fullfsync", "synchronous", "wal_autocheckpoint"
        assert [store._connections[True].execute(f"PRAGMA {name}").fetchone()[0] for name in settings] == [1, 2, 0]
        assert (tmp_path / "store.db-wal").stat().st_size < 8e6 < 30e6 < (tmp_path / "store.db").stat().st_size
