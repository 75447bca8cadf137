import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from retry_policy.stores import MemoryStore, PostgresStore, RedisStore, SQLiteStore
from tests.support.drivers import LOOPS
from tests.support.redis_server import RedisServer
from tests.support.server import Server
from tests.support.servers import Postgres, program

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture(scope="session")
def server():
    with Server() as server:
        yield server


@pytest.fixture(params=LOOPS)
def run(request):
    """Runs an async function on each event loop in turn."""
    return LOOPS[request.param]


@pytest.fixture(scope="session")
def needs_redis():
    program("redis-server")


@pytest.fixture(scope="session")
def redis_url(needs_redis, tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        yield redis.url


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres("fsync=off", "deadlock_timeout=20ms") as server:
        yield server


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres_server").empty_url())
    elif request.param == "redis":
        store = RedisStore(request.getfixturevalue("redis_url"), prefix=uuid.uuid4().hex)
    else:
        store = SQLiteStore(tmp_path / "store.db") if request.param == "sqlite" else MemoryStore()
    with store:
        yield store
