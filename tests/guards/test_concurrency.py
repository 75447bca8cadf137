import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import CircuitBreaker, ConcurrencyLimit, LimitError, RateLimiter, fixed, retry_policy
from retry_policy.testing import FakeClock
from tests.support.script import Script, caught
from tests.support.timeline import times, together


def test_first_in_first_out(run, fake_clock):
    policy = retry_policy(concurrency=ConcurrencyLimit(2))
    jobs = [(0, lambda seconds=seconds: policy.acall(fake_clock.asleep, seconds)) for seconds in (5, 1, 1, 1, 9)]
    assert times(together(run, fake_clock, *jobs)) == [5, 1, 2, 3, 12]


def test_no_slot_is_held_during_a_backoff(run, fake_clock):
    policy, script = retry_policy(concurrency=ConcurrencyLimit(1), backoff=fixed(10)), Script(TimeoutError, 1)
    assert times(together(run, fake_clock, (0, lambda: policy.acall(script)), (1, lambda: policy.acall(int)))) == [
        10,
        1,
    ]


def test_the_wait_counts_toward_max_time(run, fake_clock):
    policy = retry_policy(concurrency=ConcurrencyLimit(1), max_time=30)
    ends = together(run, fake_clock, *[(0, lambda: policy.acall(fake_clock.asleep, 100))] * 2)
    assert (times(ends), type(ends[1][1])) == ([100, 30], LimitError)


def test_threads_and_loops_together():
    policy, lock, inside = retry_policy(concurrency=ConcurrencyLimit(3)), threading.Lock(), [0]

    def count(step):
        with lock:
            inside.append(inside[-1] + step)

    async def visit():
        count(1), await asyncio.sleep(0), count(-1)

    async def tasks():
        await asyncio.gather(*(policy.acall(visit) for _ in range(50)))

    def caller(number):
        asyncio.run(tasks()) if number % 2 else [policy.call(asyncio.run, visit()) for _ in range(50)]

    assert all(outcome.ok for outcome in retry_policy().map(caller, range(8), concurrency=8))
    assert (max(inside) <= 3, len(inside)) == (True, 801)


def test_a_sync_call_that_would_deadlock_its_loop_is_refused():
    policy = retry_policy(concurrency=(limit := ConcurrencyLimit(1)))
    assert "would block the event loop" in str(caught(asyncio.run, policy.acall(policy.call, int)))
    assert repr(limit) == "ConcurrencyLimit(1)"
    with pytest.raises(ValueError, match="n must be"):
        ConcurrencyLimit(0)


@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.integers(0, 12), st.integers(0, 4), st.booleans()), min_size=1, max_size=10
    )
)
def test_nothing_leaks_under_random_cancellation(plans):
    limit, limiter, breaker = ConcurrencyLimit(2), RateLimiter(41, per=40), CircuitBreaker(3, cooldown=2)
    policy = retry_policy(concurrency=limit, limiter=limiter, breaker=breaker, backoff=fixed(2), max_tries=2)

    async def work(fails):
        await clock.asleep(1)
        if fails:
            raise TimeoutError

    async def caller(start, lifetime, turns, fails):
        await clock.asleep(start)
        task = asyncio.create_task(policy.acall(work, fails))
        await clock.asleep(lifetime)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def main():
        await asyncio.gather(*(caller(*plan) for plan in plans))

    with FakeClock() as clock:
        asyncio.run(main())
        assert limit._lines.real.is_empty and limiter._supply(clock, None).line.is_empty
        clock.advance(2 if breaker.state == "open" else 0)
        assert policy.call(int) == 0
