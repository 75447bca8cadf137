import subprocess
import sys
import time
import uuid

import pytest
import redis

from retry_policy import CircuitBreaker, Ledger, PendingQueue, RateLimiter, StoreError, key_from_args, retry_policy
from retry_policy._storage.store import Row, Space
from retry_policy.stores import RedisStore
from tests.support.redis_server import RedisServer, free_port
from tests.support.script import caught


def send(order):
    return order


def everything(store):
    return retry_policy(
        idempotency_key=key_from_args("order"),
        pending=PendingQueue(store),
        ledger=Ledger(store),
        limiter=RateLimiter(1000, name="api", store=store, by=lambda call: "hunter2"),
        breaker=CircuitBreaker(name="api", store=store),
    )


def parks_and_replays(store):
    policy = everything(store)
    assert policy.call(send, 1) == 1
    policy.breaker.trip(), caught(policy.call, send, 2), policy.breaker.reset()
    policy.pending.requeue(policy.pending.list()[0].id)
    return policy.pending.replay().sent == 1


@pytest.mark.parametrize("decode", [False, True])
def test_the_users_own_client(redis_url, decode):
    with redis.Redis.from_url(redis_url, decode_responses=decode) as client:
        with RedisStore(client, prefix=(prefix := uuid.uuid4().hex)) as store:
            assert parks_and_replays(store)
        assert "hunter2" not in repr(client.keys(f"{prefix}*"))


def test_a_cluster(needs_redis, tmp_path):
    with RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", str(free_port())) as server:
        with redis.Redis.from_url(server.url) as node:
            node.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
            assert any(b"cluster_state:ok" in state(node) or time.sleep(0.05) for _ in range(1000))
        with redis.RedisCluster.from_url(server.url, address_remap=lambda _: ("127.0.0.1", server.port)) as client:
            assert parks_and_replays(RedisStore(client))


def state(node):
    return node.eval("return redis.call('CLUSTER', 'INFO')", 0)


@pytest.mark.parametrize(("version", "message"), [("2", "newer than"), ("junk", "another program's")])
def test_other_formats_are_refused(redis_url, version, message):
    with redis.Redis.from_url(redis_url) as client:
        client.set(f"{(prefix := uuid.uuid4().hex)}:format", version)
        with pytest.raises(StoreError, match=message):
            len(PendingQueue(RedisStore(client, prefix=prefix)))


def test_the_hosts_clock_does_not_matter(redis_url, monkeypatch):
    with RedisStore(redis_url, prefix=uuid.uuid4().hex) as store:
        CircuitBreaker(name="api", store=store, cooldown=600).trip()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86400)
        assert CircuitBreaker(name="api", store=store, cooldown=600).state == "open"


def test_a_row_that_keeps_changing(redis_url):
    with RedisStore(redis_url, timeout=0.05) as store, RedisStore(redis_url) as rival:

        def step(value, now):
            rival.update(Space("s"), "k", lambda value, now: (Row(uuid.uuid4().hex), None))
            return Row("mine"), None

        with pytest.raises(StoreError):
            store.update(Space("s"), "k", step)


def test_passwords_are_never_printed(needs_redis, tmp_path, caplog):
    with RedisServer(tmp_path, "--requirepass", "right") as server:
        urls = [f"redis://:hunter2@127.0.0.1:{port}/0" for port in (server.port, free_port())]
        urls += [f"redis://127.0.0.1:{server.port}/0?password=hunter2"]
        printed = [(store := RedisStore(url), caught(everything(store).call, send, 1)) for url in urls]
        assert [type(error) for _, error in printed] == [StoreError] * 3
        assert retry_policy(limiter=RateLimiter(5, name="api", store=printed[0][0])).call(int) == 0
    printed += [
        caught(RedisStore, url)
        for url in ("redis://u:1/hunter2@h", "redis://h:hunter2", "http://:hunter2@h", "redis://:hunter2@h?x=1", 3)
    ]
    assert "hunter2" not in repr(printed) + caplog.text
    assert "carries on" in caplog.text


def test_without_the_extra():
    program = (
        "import sys; sys.modules['redis'] = None; from retry_policy.stores import RedisStore; RedisStore('redis://')"
    )
    assert "the `redis` extra" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
