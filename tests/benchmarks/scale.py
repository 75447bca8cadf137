"""Many calls at once, and long jobs: memory, and time against size."""

import asyncio
import gc
import heapq
import logging
import random
import subprocess
import sys
import time
import tracemalloc

import backoff
import stamina
import tenacity

from retry_policy import CircuitBreaker, ConcurrencyLimit, RateLimiter, RetryBudget, exponential, fixed, retry_policy
from retry_policy.testing import FakeClock
from tests.benchmarks.measure import resident, table
from tests.support.quota_jobs import outage
from tests.support.virtual_loop import VirtualLoop

WAITERS = {
    "bare sleeping tasks": lambda fail: lambda number: asyncio.sleep(600),
    "retry-policy": retry_policy(backoff=fixed(600)),
    "python-backoff": backoff.on_exception(backoff.constant, OSError, interval=600, jitter=None),
    "tenacity": tenacity.retry(wait=tenacity.wait_fixed(600)),
    "stamina": stamina.retry(on=OSError, wait_initial=600, wait_max=600, timeout=None),
}


async def waiting_megabytes(name, count):
    async def fail(number):
        raise ConnectionError

    call, before = WAITERS[name](fail), resident()
    tasks = [asyncio.create_task(call(number)) for number in range(count)]
    await asyncio.sleep(0.1)
    assert not any(task.done() for task in tasks)
    print((resident() - before) / 1e6)


def waiting():
    def in_a_fresh_process(name, count):
        command = [sys.executable, "-m", __spec__.name, name, str(count)]
        return f"{float(subprocess.check_output(command)):.1f}"

    for name in WAITERS:
        yield name, in_a_fresh_process(name, 10_000), in_a_fresh_process(name, 100_000)


def queued(make, count):
    async def main():
        call = retry_policy(clock=loop, **make())(asyncio.sleep)
        await asyncio.gather(*(call(0.001) for _ in range(count)))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        runner.run(main())


def mapped(concurrency, count):
    assert sum(outcome.ok for outcome in retry_policy().map(abs, range(count), concurrency)) == count


def amapped(concurrency, count):
    async def echo(item):
        return item

    async def main():
        async for outcome in retry_policy().amap(echo, range(count), concurrency):
            assert outcome.ok

    asyncio.run(main())


def endless(_, count):
    left = iter(range(count - 1, -1, -1))
    retry_policy(max_tries=None, backoff=fixed(0), retry_on=ZeroDivisionError).call(lambda: 1 / (not next(left)))


def growth():
    for title, job, option, count, traced in [
        ("waiters for a limiter", queued, lambda: {"limiter": RateLimiter(100)}, 1000, False),
        ("waiters for a slot", queued, lambda: {"concurrency": ConcurrencyLimit(4)}, 1000, False),
        ("items in map", mapped, 1, 100_000, True),
        ("items in map, 8 threads", mapped, 8, 100_000, True),
        ("items in amap, 8 tasks", amapped, 8, 100_000, True),
        ("attempts in one call", endless, None, 100_000, True),
    ]:
        times, peaks = [], []
        for size in (count, 10 * count):
            gc.collect(), gc.disable()  # a full collection costs more with more tasks alive, whoever made them
            start = time.perf_counter()
            job(option, size)
            times.append(f"{(time.perf_counter() - start) / size * 1e6:.1f}")
            gc.enable()
            if traced:
                tracemalloc.start(), job(option, size)
            peaks.append(f"{tracemalloc.get_traced_memory()[1] / 1000:,.0f}" if traced else "")
            tracemalloc.stop()
        yield f"{count:,} {title}", *times, *peaks


def contention(jitter, seed, clients=100):
    """Brooker's experiment: each client reads a row and writes it back, and fails if the row changed meanwhile."""
    dice, version, calls = random.Random(seed), 0, 0
    schedule, clock = exponential(10, cap=2000, jitter=jitter), FakeClock(seed)

    def hop():
        return abs(dice.normalvariate(10, 2))

    events = [(hop(), client, None, 0, None) for client in range(clients)]
    heapq.heapify(events)
    while events:
        now, client, read, number, wait = heapq.heappop(events)
        if read is None:
            heapq.heappush(events, (now + hop() + hop(), client, version, number + 1, wait))
            continue
        calls += 1
        if read == version:
            version += 1
        else:
            wait = schedule.wait(number, wait, clock._random)
            heapq.heappush(events, (now + hop() + wait + hop(), client, None, number, wait))
    return calls


def main():
    table(["Async calls waiting to retry", "10,000 (MB)", "100,000 (MB)"], waiting())
    table(["Size", "µs each", "µs each, at 10x", "Peak kB", "Peak kB, at 10x"], growth())
    kinds = [None, "full", "equal", "decorrelated"]
    table(
        ["Jitter", "Calls by 100 clients"],
        [(str(k), sum(contention(k, seed) for seed in range(50)) / 50) for k in kinds],
    )
    guards = {"none": {}, "RetryBudget()": {"budget": RetryBudget()}}
    guards["CircuitBreaker(failures=3, window=600, cooldown=300)"] = {"breaker": CircuitBreaker(3, 600, 300)}
    results = {name: outage(**options) for name, options in guards.items()}
    table(
        ["Guard", "Attempts a call in the outage", "Recovers"],
        [(k, f"{v[0]:.3f}", str(v[1])) for k, v in results.items()],
    )


if __name__ == "__main__":
    logging.disable()
    stamina.instrumentation.set_on_retry_hooks([])  # or it logs through structlog
    asyncio.run(waiting_megabytes(sys.argv[1], int(sys.argv[2]))) if sys.argv[1:] else main()
