import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_policy import CircuitBreaker, PendingQueue, StoreError
from retry_policy.stores import KEEP, PostgresStore, Row, Space
from tests.support.lossy_proxy import LossyProxy
from tests.support.redis_server import free_port
from tests.support.script import caught
from tests.support.servers import Postgres
from tests.support.shop import SENT, Shop, parks_and_replays

SPACE = Space("numbers", durable=True)


def add(store, *keys):
    steps = dict.fromkeys(keys, lambda value, now: (Row(str(int(value or 0) + 1)), int(value or 0)))
    return store.update_many(SPACE, steps)


@pytest.mark.parametrize("isolation", ["read%5C%20committed", "serializable"])
def test_rivals_set_it_up_and_change_the_same_rows(postgres_server, isolation):
    url, gate = f"{postgres_server.empty_url()}%20-cdefault_transaction_isolation%3D{isolation}", threading.Barrier(6)

    def rival(number):
        with PostgresStore(url, timeout=60) as store:
            gate.wait()
            return [add(store, *("ab" if number % 2 else "ba"))["a"] for _ in range(10)]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(count for counts in pool.map(rival, range(6)) for count in counts) == [*range(60)]


def test_a_restart_between_calls_goes_unnoticed_and_an_outage_refuses_them():
    with Postgres("fsync=off") as server, PostgresStore(server.url) as store:
        shop = Shop(store, TimeoutError, 1)
        shop.park(), server.kill(), server.start()
        assert shop.replay() == SENT
        server.kill()
        assert (type(caught(shop.send, 2)), len(shop.seen)) == (StoreError, 2)
        server.start()
        assert shop.send(3) == 1


def test_a_lost_reply_does_not_disturb_the_call(postgres_server):
    url, port = postgres_server.empty_url(), postgres_server.port
    with LossyProxy(port, b"the order") as proxy, PostgresStore(url.replace(str(port), str(proxy.port))) as store:
        shop = Shop(store, 1, idempotent=False)
        assert (shop.send("the order"), proxy.armed, shop.states(), len(shop.seen)) == (1, False, [], 1)


def test_it_connects_only_while_it_holds_forks_back(postgres_server, monkeypatch):
    psycopg, held = pytest.importorskip("psycopg"), []
    connect, store = psycopg.Connection.connect.__func__, PostgresStore(postgres_server.empty_url())

    def watched(cls, *args, **kwargs):
        held.append(store._connecting._is_owned())
        return connect(cls, *args, **kwargs)

    monkeypatch.setattr(psycopg.Connection, "connect", classmethod(watched))
    monkeypatch.setattr(psycopg, "connect", psycopg.Connection.connect)
    with store:
        assert add(store, "key") == {"key": 0}
    assert len(held) >= 2 and all(held)  # to set it up, and then for the pool


def test_a_lock_that_is_never_released(postgres_server):
    with PostgresStore(url := postgres_server.empty_url(), timeout=0.5) as store, postgres_server.connect(url) as db:
        add(store, "a")
        with db.transaction():
            db.execute("select from retry_policy_rows for update")
            assert "lock timeout" in str(caught(add, store, "a"))


def test_a_newer_format_is_refused(postgres_server):
    with PostgresStore(url := postgres_server.empty_url()) as store, postgres_server.connect(url) as db:
        len(PendingQueue(store)), db.execute("update retry_policy_format set version = 2")
    with PostgresStore(url) as store:
        assert "newer than" in str(caught(add, store, "a"))


def test_a_role_with_only_the_rights_that_the_manual_lists(postgres_server):
    with PostgresStore(url := postgres_server.empty_url()) as store, postgres_server.connect(url) as db:
        len(PendingQueue(store))
        db.execute("create role worker login password 'secret'")
        db.execute(f"grant usage on schema test{postgres_server.schemas} to worker")
        db.execute("grant select, insert, update, delete on retry_policy_rows, retry_policy_format to worker")
    with PostgresStore(url.replace("app:", "worker:")) as store:
        assert parks_and_replays(store)


def test_expired_rows_are_cleared_out(postgres_server):
    with PostgresStore(url := postgres_server.empty_url()) as store, postgres_server.connect(url) as db:
        for number in range(1500):
            store.update(Space("s"), str(number), lambda value, now: (Row("x", ttl=1e-6), None))
        assert db.execute("select count(*) from retry_policy_rows").fetchone()[0] < 300


def test_any_name_will_do(postgres_server):
    with PostgresStore(postgres_server.empty_url()) as store:
        store.update(Space("a\0%s"), "k", lambda value, now: (Row("x"), None))
        assert store.update(Space("a\0%s"), "k", lambda value, now: (KEEP, value)) == "x"


def test_the_hosts_clock_does_not_matter(postgres_server, monkeypatch):
    with PostgresStore(postgres_server.empty_url()) as store:
        CircuitBreaker(name="api", store=store, cooldown=600).trip()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
        assert CircuitBreaker(name="api", store=store, cooldown=600).state == "open"


@pytest.mark.parametrize("scheme", ["postgres", " PostgreSQL", "postgresql+psycopg"])
def test_other_schemes(postgres_server, scheme):
    with PostgresStore(postgres_server.empty_url().replace("postgresql", scheme)) as store:
        assert (store.address, add(store, "a")) == (postgres_server.url.replace("app:secret@", ""), {"a": 0})


def test_errors_name_the_cause_and_never_the_password(postgres_server, caplog):
    ports = {postgres_server.port: "authentication failed", free_port(): "refused"}
    printed = []
    for port, cause in ports.items():
        store = PostgresStore(f"postgresql://app:hunter2@127.0.0.1:{port}/postgres")
        printed += store, caught(add, store, "a")
        assert (type(printed[-1]), cause in str(printed[-1])) == (StoreError, True)
    bad = "postgresql://u:1/hunter2@h", "postgresql://u:x@hunter2@h", "postgresql://:hunter2@h?x=1", "hunter2", 3
    printed += [caught(PostgresStore, url) for url in bad]
    assert "hunter2" not in repr(printed) + caplog.text


def test_without_the_extra():
    program = "import sys; sys.modules['psycopg'] = None; import retry_policy.stores as s; s.PostgresStore('host=x')"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "the `postgres` extra" in output
