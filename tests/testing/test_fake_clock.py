import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from email.utils import formatdate

import anyio
import pytest

from retry_policy import CircuitBreaker, RateLimiter, current_key, fixed, random_key, retry_policy
from retry_policy.testing import FakeClock, FakeResponse, no_retries
from tests.support.script import Script, caught


@retry_policy
def decorated_at_import(work):
    return work()


def waits(seed):
    with FakeClock(seed) as clock:
        caught(decorated_at_import, Script(TimeoutError))
    return clock.sleeps


def test_it_takes_over_and_seeds_the_jitter():
    assert waits(1) == waits(1) != waits(2)
    assert len(waits(1)) == 4


def test_a_policys_own_clock_wins_and_clocks_nest(fake_clock):
    retry_policy(clock=(own := FakeClock())).call(Script(TimeoutError, 1))
    waits(0)
    decorated_at_import(Script(TimeoutError, TimeoutError, 1))
    assert (len(own.sleeps), len(fake_clock.sleeps)) == (1, 2)


def test_it_drives_dates(fake_clock):
    fake_clock.advance(timedelta(days=400))
    response = FakeResponse(503, {"Retry-After": formatdate(fake_clock.time() + 40, usegmt=True)})
    retry_policy(backoff=fixed(1)).call(Script(response, 1))
    assert fake_clock.sleeps == [40]
    assert repr(response) == "FakeResponse(503)"


def test_time_never_goes_back(fake_clock):
    with pytest.raises(ValueError, match="seconds"):
        fake_clock.advance(-1)
    assert repr(fake_clock) == "FakeClock(at 0 s)"


def test_tasks_wake_in_time_order(run, fake_clock):
    woke = []

    async def sleeper(seconds):
        for _ in range(seconds * 3):  # some tasks take a while to fall asleep
            await anyio.lowlevel.checkpoint()
        await fake_clock.asleep(6 - seconds)
        woke.append(fake_clock.monotonic())

    async def main():
        async with anyio.create_task_group() as tasks:
            for seconds in [1, 5, 3] * 100:
                tasks.start_soon(sleeper, seconds)

    run(main)
    assert woke == [1] * 100 + [3] * 100 + [5] * 100


def test_threads_share_it_and_each_waits_in_full(fake_clock):
    def work(_):
        start = fake_clock.monotonic()
        retry_policy(backoff=fixed(1)).call(Script(TimeoutError, TimeoutError, 1))
        return fake_clock.monotonic() - start

    with ThreadPoolExecutor(10) as pool:
        assert min(pool.map(work, range(10))) >= 2
    assert fake_clock.sleeps == [1] * 20
    assert fake_clock.monotonic() <= 20


def test_a_thread_that_never_rests_does_not_stop_time(fake_clock):
    def poll():
        while fake_clock.monotonic() < 2:
            started.set()

    started = threading.Event()
    (thread := threading.Thread(target=poll)).start()
    started.wait()
    fake_clock.sleep(1), asyncio.run(fake_clock.asleep(1)), thread.join()
    assert fake_clock.monotonic() == 2


def test_real_io_does_not_make_it_jump(run, fake_clock):
    async def real_io():
        await anyio.sleep(0.02)
        return fake_clock.monotonic()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fake_clock.asleep, 1000)
            return await retry_policy(attempt_timeout=100, max_tries=1).acall(real_io)

    assert (run(main), fake_clock.monotonic()) == (0, 1000)


def test_advance_fires_a_timeout(run, fake_clock):
    async def work():
        fake_clock.advance(101)
        await anyio.sleep_forever()

    assert type(caught(run, retry_policy(attempt_timeout=100, max_tries=1)(work))) is TimeoutError


def test_fake_time_does_not_linger_in_guards():
    breaker = CircuitBreaker(1, cooldown=3600)
    policy = retry_policy(max_tries=1, max_time=5, limiter=RateLimiter(1, per=3600), breaker=breaker)
    for _ in range(20):
        with FakeClock() as clock:
            clock.advance(10**7)
            assert type(caught(policy.call, Script(TimeoutError))) is TimeoutError
            assert breaker.state == "open"
    assert (breaker.state, policy.call(int)) == ("closed", 0)


def test_no_retries():
    policy = retry_policy(idempotency_key=random_key, fallback=lambda _: "spare", limiter=RateLimiter(1000), max_time=5)
    with no_retries():
        assert type(caught(decorated_at_import, Script(TimeoutError, 1))) is TimeoutError
        assert policy.call(Script(FakeResponse(429, {"Retry-After": "100"}), 1)) == "spare"
        assert policy.call(current_key) != "spare"
    assert retry_policy(backoff=fixed(0)).call(Script(TimeoutError, 1)) == 1
