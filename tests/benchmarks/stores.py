"""Shared state, on SQLite, and on a local Redis and PostgreSQL."""

import asyncio
import bisect
import contextlib
import itertools
import logging
import multiprocessing
import sqlite3
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import limits
import pyrate_limiter

from retry_policy import CircuitBreaker, Ledger, PendingQueue, RateLimiter, key_from_args, retry_policy
from retry_policy.stores import PostgresStore, RedisStore, SQLiteStore
from tests.benchmarks.measure import best, loop_of, table
from tests.support.redis_server import RedisServer
from tests.support.server import Server
from tests.support.servers import Postgres
from tests.support.slow_proxy import far_away

NO_LIMIT = 10**6
fork = multiprocessing.get_context("fork")


def opened(where):
    return {"redis": RedisStore, "postgresql": PostgresStore}.get(where.partition(":")[0], SQLiteStore)(where)


def nothing(order=1):
    pass


def ours(where, name):
    return retry_policy(limiter=RateLimiter(NO_LIMIT, name=name, store=opened(where)))(nothing)


def with_cost(where, name):
    return retry_policy(limiter=RateLimiter(NO_LIMIT, name=name, store=opened(where), cost=lambda call: 1))(nothing)


def peer(where, name):
    if "://" in where:
        limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.storage_from_string(where))
        item = limits.RateLimitItemPerSecond(NO_LIMIT)
        return lambda: limiter.hit(item, name)
    rates = [pyrate_limiter.Rate(NO_LIMIT, 1000)]
    limiter = pyrate_limiter.Limiter(
        pyrate_limiter.SQLiteBucket.init_from_file(rates, db_path=where + name, use_file_lock=True)
    )
    return lambda: limiter.try_acquire("x")


def in_processes(count, job, timeout=120):
    """Run `job(barrier)` in each, and return what they return."""
    barrier, results = fork.Barrier(count), fork.Queue()
    processes = [fork.Process(target=lambda: results.put(job(barrier))) for _ in range(count)]
    [process.start() for process in processes]
    return [results.get(timeout=timeout) for _ in processes], [process.join() for process in processes]


def a_second(make, where, processes):
    def job(barrier):
        call, count = make(where, name), 0
        call(), barrier.wait()
        end = time.monotonic() + 1
        while time.monotonic() < end:
            call()
            count += 1
        return count

    name = uuid.uuid4().hex
    return sum(in_processes(processes, job)[0])


def permits(places):
    for (title, where), rival in zip(places.items(), ["pyrate-limiter", "limits", None], strict=True):
        for processes in (1, 8):
            one, weighed = (a_second(make, where, processes) for make in (ours, with_cost))
            other = rival and a_second(peer, where, processes)
            compared = (rival, other, f"{one / other:.1f}x", f"{weighed / other:.1f}x") if rival else [""] * 4
            yield f"{title}, {processes}", one, weighed, *compared


def busiest_second(stamps):
    stamps = sorted(stamps)
    return max(bisect.bisect_left(stamps, stamp + 1) - index for index, stamp in enumerate(stamps))


def keeping_the_limit(places):
    def row(title, stamps, limit):
        return title, limit, busiest_second(stamps), f"{(max(stamps) - min(stamps)) / ((len(stamps) - 1) / limit):.3f}x"

    for title, where in places.items():

        def job(barrier, where=where):
            send = retry_policy(limiter=RateLimiter(50, per=1, name="fifty", store=opened(where)))(time.monotonic)
            barrier.wait()
            return [send() for _ in range(125)]

        yield row(f"4 processes, {title}", [stamp for stamps in in_processes(4, job)[0] for stamp in stamps], 50)

    for title in ("Redis", "PostgreSQL"):
        with far_away(places[title], 0.02) as far:

            def busy(barrier, far=far):
                send = retry_policy(limiter=RateLimiter(50, per=1, name="far", store=opened(far)))(time.monotonic)
                send(), barrier.wait()
                end = time.monotonic() + 12
                return [*itertools.takewhile(end.__gt__, iter(send, None))]

            stamps = [stamp for stamps in in_processes(16, busy)[0] for stamp in stamps]
        yield row(f"16 processes, {title} 20 ms away", stamps, 50)

    async def tasks():
        async with httpx.AsyncClient() as client:
            await client.get(url), arrivals.clear()
            threads = pool.map(lambda _: policy.call(shared.get, url), range(320))
            await asyncio.gather(*(policy.acall(client.get, url) for _ in range(200)))
        list(threads)

    policy, arrivals = retry_policy(limiter=RateLimiter(50)), []
    with Server() as server, httpx.Client() as shared, ThreadPoolExecutor(32) as pool:
        server.requests.default_factory = lambda: type(
            "Log", (list,), {"append": lambda self, _: arrivals.append(time.monotonic())}
        )([0])
        shared.get(url := server.url("200"))
        asyncio.run(tasks())
    yield row("32 threads and 200 tasks, counted by the server", arrivals, 50)


def recorded(places):
    db = sqlite3.connect(places["SQLite"] + "bare", isolation_level=None, check_same_thread=False)
    insert, delete = "INSERT INTO calls VALUES (?, ?)", "DELETE FROM calls WHERE id = ?"
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE calls (id PRIMARY KEY, body)")

    def two_commits():
        db.execute(insert, (key := uuid.uuid4().hex, "x" * 300))
        db.execute(delete, (key,))

    async def two_commits_in_a_thread():
        await asyncio.to_thread(db.execute, insert, (key := uuid.uuid4().hex, "x" * 300))
        await asyncio.to_thread(db.execute, delete, (key,))

    async def async_nothing(order): ...

    loops = {
        "two bare SQLite commits": loop_of(two_commits),
        "the same, async, in a thread": loop_of(two_commits_in_a_thread),
    }
    for title, where in places.items():
        store = opened(where)
        queued = retry_policy(pending=PendingQueue(store))
        once = retry_policy(ledger=Ledger(store), idempotency_key=key_from_args("order"))(nothing)
        loops[f"pending, {title}"] = loop_of(queued(nothing), {"id": 1, "cents": 500})
        loops[f"pending, {title}, async"] = loop_of(queued(async_nothing), {"id": 1, "cents": 500})
        keyed = queued.replace(idempotency_key=key_from_args("order"))(nothing)
        loops[f"pending with a key, {title}"] = loop_of(lambda keyed=keyed: keyed(uuid.uuid4().hex))
        loops[f"ledger, {title}"] = loop_of(lambda once=once: once(uuid.uuid4().hex))
        loops[f"breaker, {title}"] = loop_of(retry_policy(breaker=CircuitBreaker(name="b", store=store))(nothing))
    times = best(loops, seconds=0.1, rounds=7)
    return [(name, ns / 1000, f"{ns / times['two bare SQLite commits']:.2f}x") for name, ns in times.items()]


async def longest_tick(where):
    async def send(): ...

    store = opened(where)
    task, longest = asyncio.create_task(retry_policy(pending=PendingQueue(store)).acall(send)), 0
    db = sqlite3.connect(where, isolation_level=None)
    db.execute("BEGIN EXCLUSIVE")
    for _ in range(1000):
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start)
    assert not task.done()
    db.close()
    await task
    return longest * 1000


@contextlib.contextmanager
def all_stores():
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis, Postgres() as postgres:
        yield {"SQLite": str(Path(folder, "store.db")), "Redis": redis.url, "PostgreSQL": postgres.url}


def main():
    logging.disable()
    with all_stores() as places:
        header = [
            "Store, processes",
            "Permits a second",
            "With `cost=`",
            "Peer",
            "Peer's",
            "Ratio",
            "Ratio with `cost=`",
        ]
        table(header, permits(places))
        table(["Sharing one limiter", "Limit a second", "Busiest second", "Time over least"], keeping_the_limit(places))
        table(["A recorded call", "µs", "Over two commits"], recorded(places))
        print(
            f"\nLongest 1 ms tick of a loop whose store is locked: {asyncio.run(longest_tick(places['SQLite'])):.1f} ms"
        )


if __name__ == "__main__":
    main()
