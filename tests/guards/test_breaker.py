import asyncio
import contextlib
import logging

import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import CircuitBreaker, CircuitOpenError, RateLimiter, RetryBudget, failure_of, fixed, retry_policy
from retry_policy.integrations.httpx import RetryTransport
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.quota_jobs import outage
from tests.support.script import Script, StatusError, caught
from tests.support.timeline import times, together


def feed(breaker, *steps, **options):
    """One attempt for each step. Returns the state afterwards."""
    for step in steps:
        with contextlib.suppress(Exception):
            retry_policy(breaker=breaker, max_tries=1, **options).call(Script(step))
    return breaker.state


def half_open(clock):
    breaker = CircuitBreaker(1, cooldown=30)
    breaker.trip(), clock.advance(30)
    assert breaker.state == "half_open"
    return breaker


@pytest.mark.parametrize("clock", [FakeClock, contextlib.nullcontext])
@pytest.mark.parametrize("bad", [TimeoutError, FakeResponse(500), StatusError(503)])
def test_the_ratio_needs_enough_attempts(bad, clock):
    with clock():
        assert feed(breaker := CircuitBreaker(), *[bad] * 9) == "closed"
        assert feed(breaker, bad) == "open"
        assert feed(breaker := CircuitBreaker(), *[1, FakeResponse(404)] * 3, *[bad] * 5) == "closed"
        assert feed(breaker, bad) == "open"


def test_old_attempts_leave_the_window(fake_clock):
    ratio, count = CircuitBreaker(min_attempts=2), CircuitBreaker(3)
    feed(ratio, *[1] * 50), feed(count, TimeoutError)
    fake_clock.advance(59)
    assert (feed(ratio, TimeoutError), feed(count, TimeoutError, 1)) == ("closed", "closed")
    fake_clock.advance(1)
    assert (feed(ratio, TimeoutError), feed(count, TimeoutError, 1)) == ("open", "closed")
    assert feed(count, TimeoutError) == "open"


def test_what_is_not_a_failure(fake_clock):
    steps = [FakeResponse(429), StatusError(403, {"Retry-After": "1"}), StatusError(404), KeyError, "not yet"]
    assert feed(breaker := CircuitBreaker(1), *steps, retry_if_result=lambda value: value == "not yet") == "closed"
    with pytest.raises(asyncio.CancelledError):
        feed(breaker, asyncio.CancelledError)
    assert breaker.state == "closed"
    assert feed(breaker, TimeoutError, idempotent=False) == "open"


def test_the_refusal(fake_clock, caplog):
    caplog.set_level(logging.INFO)
    policy = retry_policy(breaker=(breaker := CircuitBreaker(2, name="shop")), backoff=fixed(1))
    error = caught(policy.call, script := Script(TimeoutError))
    assert (type(error), type(error.__cause__), error.retry_after, script.calls) == (
        CircuitOpenError,
        TimeoutError,
        30,
        2,
    )
    fake_clock.advance(10)
    error = caught(policy.replace(max_tries=9).call, script)
    assert (error.retry_after, error.__cause__, failure_of(error).attempts, script.calls) == (20, None, (), 2)
    breaker.reset()
    assert policy.call(int) == 0
    assert [message for message in caplog.messages if "went" in message] == [
        "CircuitBreaker(name='shop') went from closed to open",
        "CircuitBreaker(name='shop') went from open to closed",
    ]


def test_a_backoff_that_outlasts_the_cooldown_goes_on(fake_clock):
    assert retry_policy(breaker=CircuitBreaker(1, cooldown=5), backoff=fixed(5)).call(Script(TimeoutError, 1)) == 1


@pytest.mark.parametrize(
    ("step", "state"),
    [
        (1, "closed"),
        (FakeResponse(404), "closed"),
        (TimeoutError, "open"),
        (KeyError, "half_open"),
        (FakeResponse(500, {"x-should-retry": "false"}), "half_open"),
        (FakeResponse(429), "half_open"),
    ],
)
def test_what_a_probe_decides(step, state, fake_clock):
    assert feed(breaker := half_open(fake_clock), step) == state
    assert feed(breaker, 1) == ("open" if state == "open" else "closed")


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 9), st.sampled_from([TimeoutError, KeyError])), max_size=12)
)
def test_never_more_than_one_probe(plans):
    breaker, inside = CircuitBreaker(1, cooldown=10), [0]

    async def probe(seconds, error):
        inside.append(inside[-1] + 1)
        await clock.asleep(seconds)
        inside.append(inside[-1] - 1)
        raise error

    with FakeClock() as clock:
        breaker.trip()
        call = retry_policy(breaker=breaker, max_tries=1)(probe)
        together(lambda main: asyncio.run(main()), clock, *[(at, lambda rest=rest: call(*rest)) for at, *rest in plans])
    assert max(inside) == any(at >= 10 for at, _, _ in plans)


def test_a_cancelled_probe_frees_its_slot(run, fake_clock):
    policy = retry_policy(breaker=(breaker := half_open(fake_clock)))

    async def main():
        with anyio.CancelScope() as scope:
            await policy.acall(lambda: scope.cancel() or anyio.sleep_forever())

    run(main)
    assert feed(breaker, 1) == "closed"


def test_a_probe_that_hangs_expires(run, fake_clock):
    policy = retry_policy(breaker=(breaker := half_open(fake_clock)), max_tries=1)

    async def hang():
        await fake_clock.asleep(100)
        raise TimeoutError

    ends = together(
        run, fake_clock, (0, lambda: policy.acall(hang)), *[(at, lambda: policy.acall(int)) for at in (29, 31)]
    )
    assert ([type(value) for _, value in ends], breaker.state) == ([TimeoutError, CircuitOpenError, int], "closed")


def test_probes_slower_than_the_cooldown_can_still_close_it(run, fake_clock):
    policy = retry_policy(breaker=(breaker := half_open(fake_clock)))
    together(
        run, fake_clock, (0, lambda: policy.acall(fake_clock.asleep, 40)), (31, lambda: policy.acall(Script(KeyError)))
    )
    assert breaker.state == "closed"


@pytest.mark.parametrize("options", [{}, {"retry_on": Exception}])
def test_a_probe_that_meets_another_breaker_or_no_permit_frees_its_slot(options, fake_clock):
    breaker, other, limiter = half_open(fake_clock), CircuitBreaker(), RateLimiter(1, per=60)
    other.trip(), retry_policy(limiter=limiter).call(int)
    policy = retry_policy(breaker=breaker, max_tries=1, **options)
    caught(policy.call, retry_policy(breaker=other).call, int)
    caught(policy.replace(limiter=limiter, max_time=1).call, int)
    assert (breaker.state, feed(breaker, 1)) == ("half_open", "closed")


@pytest.mark.parametrize(("step", "resets", "state"), [(1, False, "open"), (TimeoutError, True, "closed")])
def test_results_from_before_the_trip_are_ignored(step, resets, state, fake_clock):
    breaker = CircuitBreaker(1)
    with contextlib.suppress(TimeoutError):
        retry_policy(breaker=breaker, max_tries=1).call(
            lambda: (breaker.trip(), resets and breaker.reset(), Script(step)())
        )
    assert breaker.state == state


def test_callers_who_waited_for_a_permit_see_that_it_opened(run, fake_clock):
    policy, script = retry_policy(breaker=CircuitBreaker(1), limiter=RateLimiter(41, per=40)), Script(TimeoutError)

    async def slow():
        await fake_clock.asleep(0.5)
        script()

    assert (times(together(run, fake_clock, *[(0, lambda: policy.acall(slow))] * 4)), script.calls) == (
        [0.5, 1, 1, 1],
        1,
    )


def test_a_probe_may_wait_for_its_permit(fake_clock):
    policy = retry_policy(breaker=(breaker := CircuitBreaker()), limiter=RateLimiter(1, per=40))
    policy.call(int), breaker.trip(), fake_clock.advance(30), policy.call(int)
    assert breaker.state == "closed"


def test_it_follows_a_policys_own_clock():
    policy = retry_policy(breaker=(breaker := CircuitBreaker()), clock=(clock := FakeClock()))
    breaker.trip()
    assert type(caught(policy.call, int)) is CircuitOpenError
    clock.advance(30)
    assert breaker.state == "half_open"


def test_an_open_breaker_stops_the_fast_path():
    policy = retry_policy(breaker=(breaker := CircuitBreaker()))
    breaker.trip()
    assert type(caught(policy.call, int)) is type(caught(asyncio.run, policy.acall(int))) is CircuitOpenError


@pytest.mark.parametrize("option", ["failures", "window", "cooldown", "failure_ratio", "min_attempts"])
def test_bad_values(option):
    with pytest.raises(ValueError, match=option):
        CircuitBreaker(**{option: 0})


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [({}, 4.9, 5), ({"budget": RetryBudget()}, 1.1, 1.15), ({"breaker": CircuitBreaker(3, 600, 300)}, 0, 0.02)],
    ids=repr,
)
def test_a_ten_minute_outage(options, low, high):
    attempts_per_call, recovered = outage(**options)
    assert low <= attempts_per_call <= high
    assert recovered


class TestBudget:
    def retries(self, budget):
        script = Script(TimeoutError)
        caught(retry_policy(budget=budget, max_tries=None, backoff=fixed(0)).call, script)
        return script.calls - 1

    def calls(self, budget, count):
        for _ in range(count):
            retry_policy(budget=budget).call(int)

    @pytest.mark.parametrize("clock", [FakeClock, contextlib.nullcontext])
    def test_a_share_of_the_calls_plus_the_reserve(self, clock):
        with clock():
            self.calls(budget := RetryBudget(0.1, reserve=3), 49)
            assert (self.retries(budget), self.retries(budget)) == (8, 0)

    def test_old_calls_only_refill_the_reserve(self, fake_clock):
        assert self.retries(budget := RetryBudget(0.1, reserve=3)) == 3
        self.calls(budget, 1000)
        for _ in range(2):
            fake_clock.advance(61), self.calls(budget, 1)
        assert self.retries(budget) == 3

    def test_the_reserve_is_back_after_a_quiet_spell(self, fake_clock):
        assert self.retries(budget := RetryBudget(0, reserve=3)) == 3
        fake_clock.advance(120)
        assert self.retries(budget) == 3


def test_one_dead_host_does_not_open_it_for_another(store, fake_clock):
    def answer(request):
        return httpx.Response(503 if request.url.host == "dead.test" else 200)

    breaker = CircuitBreaker(2, by=lambda call: call.arguments["request"].url.host, name="hosts", store=store)
    with httpx.Client(transport=RetryTransport(retry_policy(breaker=breaker), httpx.MockTransport(answer))) as client:
        assert type(caught(client.get, "http://dead.test")) is CircuitOpenError
        assert (client.get("http://well.test").status_code, breaker.state) == (200, "open")
        breaker.reset()
        assert breaker.state == "closed"


def test_idle_tenants_are_forgotten(fake_clock):
    breaker = CircuitBreaker(by=lambda call: call.arguments["x"])
    for tenant in range(3000):
        retry_policy(breaker=breaker).call(lambda x: x, tenant), fake_clock.advance(1)
    assert len(breaker._holders.get(fake_clock).known) < 500
