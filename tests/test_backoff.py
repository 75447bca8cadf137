import os
import random
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import TryAgain, exponential, fixed, retry_policy
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.script import Script, caught

JITTERS = [None, "full", "equal", "decorrelated", 0.5]


def waits(backoff, count, seed=0, error=TimeoutError):
    with FakeClock(seed) as clock:
        caught(retry_policy(backoff=backoff, max_tries=count + 1).call, Script(error))
    return clock.sleeps


def nth(backoff, number):
    return [waits(backoff, number, seed)[-1] for seed in range(300)]


def test_plain_schedules():
    assert waits(fixed(timedelta(seconds=2)), 3) == [2, 2, 2]
    assert waits(exponential(jitter=None), 7) == [1, 2, 4, 8, 16, 32, 32]
    assert waits(exponential(0.5, factor=3, cap=timedelta(seconds=10), jitter=0), 4) == [0.5, 1.5, 4.5, 10]
    assert waits(exponential(2, factor=1, cap=2, jitter=None), 2) == [2, 2]


@pytest.mark.parametrize("wrap", [lambda schedule: schedule, lambda schedule: lambda attempt: schedule(attempt)])
@pytest.mark.parametrize(
    ("backoff", "number", "low", "high"),
    [
        (exponential(), 3, 0, 4),
        (exponential(jitter=" Equal "), 3, 2, 4),
        (exponential(jitter=2), 3, 4, 6),
        (exponential(jitter=2, cap=5), 3, 4, 5),
        (exponential(2, jitter="decorrelated"), 1, 2, 6),
        (exponential(0.1, jitter="decorrelated"), 1, 0.1, 0.3),
        (exponential(2, jitter="decorrelated"), 2, 2, 18),
        (fixed(2, jitter="full"), 3, 0, 2),
        (fixed(2, jitter=timedelta(seconds=1)), 3, 2, 3),
        (fixed(2, jitter="decorrelated"), 3, 2, 6),
    ],
    ids=repr,
)
def test_jitter_fills_its_range(backoff, number, low, high, wrap):
    drawn, margin = nth(wrap(backoff), number), (high - low) / 6
    assert low <= min(drawn) < low + margin
    assert high - margin < max(drawn) <= high + 1e-9


@given(st.floats(0, 100), st.floats(1, 1000), st.floats(0, 1000), st.sampled_from(JITTERS), st.integers())
def test_no_wait_exceeds_the_cap(initial, factor, room, jitter, seed):
    schedule = exponential(initial, factor=factor, cap=initial + room, jitter=jitter)
    assert all(0 <= wait <= initial + room for wait in waits(schedule, 12, seed))


@pytest.mark.parametrize(("initial", "last"), [(1, 32), (0, 0)])
def test_attempt_5000_does_not_overflow(initial, last):
    assert waits(exponential(initial, jitter=None), 5000)[-1] == last


def test_a_schedule_per_error():
    def schedule(attempt):
        return timedelta(seconds=attempt.number) if attempt.error_type == "TimeoutError" else 9

    assert waits(schedule, 2) == [1, 2]
    assert waits(schedule, 2, error=ConnectionError) == [9, 9]


def test_a_schedule_is_not_asked_about_the_last_attempt():
    assert waits(lambda attempt: [3, 5][attempt.number - 1], 2) == [3, 5]


@pytest.mark.parametrize("bad", [float("nan"), -1, float("inf"), None, "1"])
def test_a_bad_wait_is_refused_and_keeps_the_real_error(bad):
    with pytest.raises((ValueError, TypeError), match="the result of backoff") as raised:
        retry_policy(backoff=lambda attempt: bad).call(Script(TimeoutError))
    assert isinstance(raised.value.__context__, TimeoutError)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lambda: fixed(-1), "seconds"),
        (lambda: fixed("3"), "seconds"),
        (lambda: fixed(1e12), "seconds"),
        (lambda: fixed(1, jitter="half"), "jitter"),
        (lambda: fixed(1, jitter=True), "jitter"),
        (lambda: exponential(float("nan")), "initial"),
        (lambda: exponential(60, cap=32), "cap"),
        (lambda: exponential(floor=9, cap=8), "cap"),
        (lambda: exponential(floor=-1), "floor"),
        (lambda: exponential(cap=float("inf")), "cap"),
        (lambda: exponential(factor=0.5), "factor"),
        (lambda: exponential(factor=1001), "factor"),
    ],
)
def test_bad_values(make, option):
    with pytest.raises((ValueError, TypeError), match=f"^{option}"):
        make()


def test_reprs():
    assert repr(exponential()) == "exponential(1, factor=2, cap=32, jitter='full')"
    assert repr(fixed(0.5)) == "fixed(0.5, jitter=None)"


def first_wait():
    attempts = []
    retry_policy(backoff=exponential(1e-6), on_attempt=attempts.append).call(Script(TimeoutError, "ok"))
    return attempts[0].wait


def test_the_global_random_state_is_neither_used_nor_disturbed():
    random.seed(1)
    state, first = random.getstate(), first_wait()
    assert random.getstate() == state
    assert first_wait() != first


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_jitter_differs_after_a_fork():
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, repr(first_wait()).encode())
        os._exit(0)
    os.waitpid(child, 0)
    assert float(os.read(reader, 100)) != first_wait()


def test_a_policys_own_fake_clock_seeds_its_jitter():
    def jittered():
        steps = Script(TimeoutError, TryAgain(10), 1)
        retry_policy(clock=(clock := FakeClock(3))).call(steps)
        return clock.sleeps

    assert jittered() == jittered()


def test_the_jitter_of_a_fixed_wait():
    assert 2.5 < max(waits(fixed(2, jitter=1), 200)) <= 3
    assert 5.9 < max(waits(fixed(2, jitter="decorrelated"), 200)) <= 6
    assert 20 < max(waits(fixed(2, jitter=30), 200)) <= 32


def test_a_floor_and_the_default_cap():
    assert waits(exponential(floor=3, jitter=None), 7) == [3, 3, 4, 8, 16, 32, 32]
    assert waits(exponential(60, jitter=None), 2) == waits(exponential(floor=60, jitter=None), 2) == [60, 60]
    assert repr(exponential(floor=3)) == "exponential(1, factor=2, floor=3, cap=32, jitter='full')"


@pytest.mark.parametrize("jitter", ["full", "equal", "decorrelated", 2])
def test_jitter_spreads_above_the_floor_and_does_not_pile_up_on_it(jitter):
    drawn = waits(exponential(6, floor=5, cap=100, factor=1, jitter=jitter), 200)
    assert min(drawn) > 5
    assert len(set(drawn)) > 100


def test_the_floor_holds_for_a_shorter_hint(fake_clock):
    script = Script(*(FakeResponse(503, {"Retry-After": hint}) for hint in ("1", "9")), "ok")
    retry_policy(backoff=exponential(floor=4, jitter=None)).call(script)
    assert fake_clock.sleeps == [4, 9]
