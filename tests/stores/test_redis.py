import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import redis

from retry_policy import CircuitBreaker, PendingQueue, RateLimiter, StoreError, retry_policy
from retry_policy._runtime import forks
from retry_policy._storage.store import Row, Space
from retry_policy.stores import RedisStore
from tests.support.redis_server import RedisServer, free_port
from tests.support.script import caught
from tests.support.shop import Shop, everything, parks_and_replays, send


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


def test_a_full_server_refuses_new_calls_and_can_be_drained(needs_redis, tmp_path):
    with RedisServer(tmp_path) as server, RedisStore(server.url) as store, redis.Redis.from_url(server.url) as admin:
        shop = Shop(store, *[ConnectionRefusedError] * 20, 1)
        [shop.park(order) for order in range(20)]
        admin.config_set("maxmemory", 1)
        assert "maxmemory" in str(caught(shop.send, "one too many"))
        assert (shop.queue.replay(concurrency=5).sent, admin.dbsize()) == (20, 1)


def test_the_rights_that_the_manual_lists_are_enough(needs_redis, tmp_path):
    rights = re.search(r"ACL SETUSER \w+ on >\w+ (.*)", (Path(__file__).parents[2] / "docs/stores.md").read_text())[1]
    with RedisServer(tmp_path) as server, redis.Redis.from_url(server.url) as admin:
        admin.execute_command("ACL", "SETUSER", "app", "on", ">secret", *rights.split())
        with RedisStore(f"redis://app:secret@127.0.0.1:{server.port}/1") as store:
            assert parks_and_replays(store)


@pytest.mark.parametrize("scheme", ["valkey", " Valkey", "REDIS"])
def test_other_schemes(redis_url, scheme):
    with RedisStore(redis_url.replace("redis", scheme), prefix=uuid.uuid4().hex) as store:
        assert (store.address, parks_and_replays(store)) == (redis_url, True)


def test_a_sentinels_store_goes_by_its_service():
    client = redis.Sentinel([("127.0.0.1", free_port())]).master_for("orders", db=2, password="hunter2")
    assert repr(RedisStore(client)) == "RedisStore('redis+sentinel://orders/2')"


def test_without_the_extra():
    program = (
        "import sys; sys.modules['redis'] = None; from retry_policy.stores import RedisStore; RedisStore('redis://')"
    )
    assert "the `redis` extra" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_a_command_holds_forks_back(redis_url, monkeypatch):
    held, execute = [], redis.Redis.execute_command

    def watched(*args, **kwargs):
        held.append(forks.this_thread.lock._is_owned())
        return execute(*args, **kwargs)

    monkeypatch.setattr(redis.Redis, "execute_command", watched)
    with RedisStore(redis_url, prefix="forks") as store:
        store.now()
    assert held and all(held)
