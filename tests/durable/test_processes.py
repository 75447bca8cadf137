"""Real processes, on SQLite, on a Redis that writes to disk, and on PostgreSQL with and without a pooler."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from retry_policy import CircuitBreaker, PendingQueue
from retry_policy.stores import PostgresStore, RedisStore, SQLiteStore
from tests.support.redis_server import RedisServer
from tests.support.server import Handler, Server
from tests.support.servers import Postgres

SENDER = Path(__file__).parents[1] / "support" / "sender.py"


@pytest.fixture(params=["sqlite", "redis", "postgres", "pgbouncer"])
def world(request, tmp_path):
    def start(*arguments):
        environment = os.environ | {"STORE": where, "NOTES": str(notes)}
        output = {"stdout": subprocess.PIPE, "stderr": errors.open("a")}
        with output["stderr"]:
            return subprocess.Popen([sys.executable, SENDER, *map(str, arguments)], env=environment, **output)

    def run(*arguments):
        with start(*arguments) as process:
            return process.wait()

    notes, errors, server = tmp_path / "notes", tmp_path / "errors", None
    with contextlib.ExitStack() as stack:
        if request.param == "sqlite":
            store = SQLiteStore(where := str(tmp_path / "store.db"))
        elif request.param == "redis":
            request.getfixturevalue("needs_redis")
            server = stack.enter_context(RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always"))
            store = RedisStore(where := server.url)
        else:
            server = stack.enter_context(Postgres("fsync=off"))
            store = PostgresStore(where := server.url if request.param == "postgres" else server.behind_pgbouncer())
        stack.enter_context(store)
        yield SimpleNamespace(
            start=start, run=run, store=store, server=server, errors=errors, notes=lambda: notes.read_text().split()
        )


class Till(Handler):
    """Honours keys, loses replies, and has outages."""

    def do_POST(self):
        shop, order = self.server, self.read_body().decode()
        if not order:  # its sender died half-way through the request
            return self.step_drop()
        with shop.lock:
            luck = shop.dice.random() if shop.flaky else 1
            if not shop.down and (key := self.headers["Idempotency-Key"]) not in shop.keys:
                shop.keys.add(key)
                shop.applied[order] += 1
            down = shop.down
        return self.answer(503, {}) if down else self.step_drop() if luck < 0.3 else self.answer(200, {})


def test_100_kills_lose_nothing_and_double_nothing(world):
    with Server(handler=Till) as shop:
        shop.dice, shop.flaky, shop.down = random.Random(0), True, False
        with world.start(1, "kill_senders", shop.base) as senders:
            for wave in map(int, senders.stdout):
                shop.down = wave % 5 == 1
                if wave == 12 and world.server:
                    world.server.kill(), world.server.start()
        assert senders.returncode == 0, world.errors.read_text()
        queue, shop.flaky = PendingQueue(world.store), False
        recorded = {call.arguments["number"] for call in queue}
        assert world.run(2, "drain") == 0
    assert len(recorded) >= 10
    assert queue.list() == []
    assert shop.applied == Counter({*world.notes(), *recorded})


def test_8_processes_race_on_1000_keys(world):
    assert world.run(8, "race") == 0, world.errors.read_text()
    assert sorted(map(int, world.notes())) == [*range(1000)]


def test_a_killed_owners_work_is_not_rerun(world):
    world.run(1, "die"), world.run(1, "race")
    assert world.notes() == ["0"]
    assert "LedgerError: an earlier run with this key may have been applied" in world.errors.read_text()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("driver", ["map", "amap"])
def test_a_bulk_job_resumes_and_pays_again_only_for_what_was_in_flight(world, driver, stop):
    assert world.run(0, "bulk", driver, stop.value) == -stop
    paid_first = len(world.notes())
    assert world.run(0, "bulk", driver, 0) == 0, world.errors.read_text()
    assert (100 <= paid_first < 200, set(map(int, world.notes()))) == (True, {*range(200)})
    assert len(world.notes()) <= 200 + 4  # its concurrency


def test_a_worker_thread_outlives_the_main_one(world):
    assert (world.run(0, "outlive"), world.notes()) == (0, ["7"])


def test_calls_that_are_cancelled_as_the_program_ends_are_parked(world):
    assert world.run(0, "cancel_and_exit") == 0
    assert Counter(call.reason for call in PendingQueue(world.store)) == {"interrupted": 50}


def test_the_first_trip_to_a_store_imports_nothing_that_a_fork_could_cut_short(world):
    assert world.run(0, "first_call") == 0, world.errors.read_text()


def test_a_fork_among_busy_threads(world):
    assert world.run(0, "fork_among_threads") == 0, world.errors.read_text()


def test_4_processes_share_a_limiter(world):
    """A slow machine can only stretch this. The count in every window is checked by the benchmark."""
    start = time.time()
    assert world.run(4, "paced") == 0
    stamps = sorted(map(float, world.notes()))
    assert len(stamps) == 80
    assert all(stamp - start >= count / 50 for count, stamp in enumerate(stamps))


def test_one_trip_stops_all_processes_and_only_one_probes(world):
    CircuitBreaker(name="api", store=world.store, cooldown=0.001).trip()
    world.run(4, "probe")
    assert Counter(world.notes()) == {"probe": 1, "refused": 3}
    CircuitBreaker(name="api", store=world.store, cooldown=600).trip()
    world.run(4, "probe")
    assert Counter(world.notes()) == {"probe": 1, "refused": 7}
