"""The pending queue at scale, and beside other durable queues. Name sections to run only those."""

import asyncio
import contextlib
import functools
import itertools
import logging
import sys
import time
import uuid

import psycopg

from retry_policy import PendingQueue, retry_policy
from retry_policy.stores import SQLiteStore
from tests.benchmarks.measure import resident, table
from tests.benchmarks.stores import all_stores, fork, in_processes, opened
from tests.support.slow_proxy import far_away


class FarSQLite(SQLiteStore):
    """A disk on which each commit takes 20 ms."""

    def update_many(self, space, steps):
        time.sleep(0.02)
        return super().update_many(space, steps)


async def in_tasks(count, concurrency, call):
    async def work():
        for number in numbers:
            await call(number)

    numbers = iter(range(count))
    await asyncio.gather(*(work() for _ in range(concurrency)))


def live_calls(places):
    """10,000 calls of 45 s, under the default lease of 30 s. Another process looks for abandoned ones each second."""
    for title, where in places.items():
        with contextlib.nullcontext() if title == "SQLite" else far_away(where, 0.02) as far:

            def calls(far=far, where=where):
                @retry_policy(pending=PendingQueue(opened(far) if far else FarSQLite(where), name="live"))
                async def send(order):
                    await asyncio.sleep(45)

                asyncio.run(in_tasks(10_000, 10_000, send))

            (process := fork.Process(target=calls)).start()
            start, lapsed, least = time.monotonic(), set(), 30
            with opened(where) as store:
                space = PendingQueue(store, name="live")._records.space
                while process.join(1) or process.is_alive():
                    now, rows = store.now(), store.scan(space, "", 10_000)
                    lapsed |= {key for key, due in rows if due <= now}
                    least = min([least, *(due - now for _, due in rows)])
                assert (process.exitcode, store.count(space)) == (0, 0)
            yield title, len(lapsed), f"{least:.1f}", f"{time.monotonic() - start:.1f}"


def backlog(where, count, seconds, is_async):
    queue, down, sizes = PendingQueue(opened(where), name=uuid.uuid4().hex), [True], []

    def begin(order):
        if down:
            raise ConnectionRefusedError
        if order % 1000 == 999:
            sizes.append(resident())

    def send(order):
        begin(order), seconds and time.sleep(seconds)

    async def send_async(order):
        begin(order), await asyncio.sleep(seconds)

    policy = retry_policy(pending=queue, max_tries=1, fallback=id)
    if is_async:
        asyncio.run(in_tasks(count, 200, policy(send_async)))
    else:
        [*map(policy(send), range(count))]
    down.clear()
    return queue, sizes


def replay(title, where, count, is_async):
    queue, sizes = backlog(where, count, 0.2, is_async)
    start = time.perf_counter()
    assert queue.replay(concurrency=100).sent == count
    took, case = time.perf_counter() - start, f"{title}, {count:,}, {'async' if is_async else 'sync'}"
    return case, f"{took:.1f}", f"{took / count / 0.002:.2f}x", (sizes[-1] - sizes[len(sizes) // 10]) / 1000


def replays(places):
    """Calls of 0.2 s, 100 at once."""
    for (title, where), is_async in itertools.product(places.items(), (False, True)):
        yield in_processes(1, lambda _, case=(title, where, 10_000, is_async): replay(*case))[0][0]


def long_replays(places):
    """The stores run side by side, to save time."""
    cases = [*places.items()]
    yield from sorted(in_processes(3, lambda barrier: replay(*cases[barrier.wait()], 100_000, True), timeout=900)[0])


def sharing_commits(places):
    for title, where in places.items():

        @retry_policy(pending=PendingQueue(opened(where)))
        async def send(order): ...

        rates = {1: 0, 100: 0}
        for concurrency in [*rates] * 3:
            start = time.perf_counter()
            asyncio.run(in_tasks(3000, concurrency, send))
            rates[concurrency] = max(rates[concurrency], 3000 / (time.perf_counter() - start))
        yield title, rates[1], rates[100], f"{rates[100] / rates[1]:.1f}x"


def peers(places, count=1000):
    import procrastinate
    from dbos import DBOS

    def each(job):
        start = time.perf_counter()
        job()
        return (time.perf_counter() - start) / count * 1e6

    url = places["PostgreSQL"]
    db = psycopg.connect(url, autocommit=True)
    db.execute("create table bare (id int primary key, body text)")

    def two_commits(number):
        db.execute("insert into bare values (%s, %s)", (number, "x" * 300))
        db.execute("delete from bare where id = %s", (number,))

    @retry_policy(pending=PendingQueue(opened(url)))
    def recorded(order): ...

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "run_admin_server": False})

    @DBOS.step()
    def step(order): ...

    @DBOS.workflow()
    def workflow(order):
        step(order)

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="job")
    async def job(order): ...

    async def procrastinated(concurrency, first=False):
        async with app.open_async():
            first and await app.schema_manager.apply_schema_async()
            await job.batch_defer_async(*({"order": order} for order in range(count)))
            start = time.perf_counter()
            quiet = {"install_signal_handlers": False, "listen_notify": False}
            await app.run_worker_async(wait=False, concurrency=concurrency, **quiet)
            return (time.perf_counter() - start) / count * 1e6

    DBOS.launch()
    rounds = [
        [
            *(each(lambda call=call: [*map(call, range(count))]) for call in (two_commits, recorded, workflow)),
            each(backlog(url, count, 0, is_async=False)[0].replay),
            asyncio.run(procrastinated(1, first=number == 0)),
            each(functools.partial(backlog(url, count, 0, is_async=True)[0].replay, concurrency=10)),
            asyncio.run(procrastinated(10)),
        ]
        for number in range(3)
    ]
    DBOS.destroy()
    bare, ours, dbos, replayed, theirs, replayed_10, theirs_10 = map(min, zip(*rounds, strict=True))
    yield "A recorded call", ours, "DBOS, a workflow of one step", dbos, f"{dbos / ours:.1f}x", bare
    yield "A replayed call", replayed, "procrastinate, a job that is queued", theirs, f"{theirs / replayed:.1f}x", bare
    yield "The same, 10 at once", replayed_10, "procrastinate", theirs_10, f"{theirs_10 / replayed_10:.1f}x", bare


SECTIONS = {
    live_calls: ["10,000 live calls, 20 ms from", "Leases lost", "Least time left on one, s", "Seconds in all"],
    replays: ["Replay", "Seconds", "Over the least", "Growth in memory, kB"],
    long_replays: ["A long replay", "Seconds", "Over the least", "Growth in memory, kB"],
    sharing_commits: ["Async recorded calls a second", "One at a time", "100 at once", "Ratio"],
    peers: ["On PostgreSQL", "µs", "Peer", "Peer's µs", "Our rate over theirs", "Two bare commits, µs"],
}

if __name__ == "__main__":
    logging.disable()
    with all_stores() as places:
        for section, header in SECTIONS.items():
            if section.__name__ in (sys.argv[1:] or [section.__name__]):
                table(header, section(places))
