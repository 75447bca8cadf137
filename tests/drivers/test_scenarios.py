"""One table, through every driver on every event loop, on the fake clock and on the real one."""

import time
from dataclasses import dataclass, field

import pytest

from retry_policy import (
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimit,
    LimitError,
    RateLimiter,
    RetryBudget,
    TryAgain,
    current_key,
    exponential,
    failure_of,
    fixed,
    random_key,
    retry_policy,
    time_left,
)
from retry_policy._guards.pacing import supply
from retry_policy._runtime.clock import RealClock
from retry_policy.testing import FakeResponse
from tests.support import drivers
from tests.support.script import Script, StatusError, caught

Reset = ConnectionResetError


@dataclass
class Case:
    steps: list
    waits: list
    ends: object = "ok"  # a value, a status, or an exception class
    reason: str | None = None
    options: dict = field(default_factory=dict)
    calls: int | None = None


def raised():
    return {
        "at once": Case(["ok"], []),
        "recovers": Case([Reset, TimeoutError, "ok"], [1, 2]),
        "runs out": Case([Reset], [1, 2, 4, 8], Reset, "max_tries"),
        "a bug": Case([KeyError], [], KeyError, "final"),
        "a bug later": Case([Reset, KeyError], [1], KeyError, "final"),
        "400": Case([StatusError(400)], [], StatusError, "final", {"retry_on": Exception}),
        "401": Case([StatusError(401)], [], StatusError, "final", {"retry_on": "4xx"}),
        "never_on": Case([Reset], [], Reset, "final", {"never_on": OSError}),
        "hint": Case([StatusError(429, {"Retry-After": "50"}), "ok"], [50]),
        "long hint": Case([StatusError(503, {"Retry-After": "121"})], [], StatusError, "max_retry_after"),
        "TryAgain": Case([TryAgain(7), TryAgain, "ok"], [7, 2]),
        "max_time": Case([Reset], [1, 2], Reset, "max_time", {"max_time": 6}),
        "unsafe": Case([ConnectionRefusedError, Reset], [1], Reset, "unsafe", {"idempotent": False}),
        "group": Case([ExceptionGroup("", [Reset(), TimeoutError()]), "ok"], [1]),
        "budget": Case([Reset], [1], Reset, "budget", {"budget": RetryBudget(0, reserve=1)}),
        "breaker": Case([Reset], [1], CircuitOpenError, "circuit_open", {"breaker": CircuitBreaker(2)}),
        "limiter": Case([Reset, "ok"], [1, 9.25], options={"limiter": RateLimiter(1, per=10)}, calls=2),
        "no permit": Case([Reset], [1], LimitError, "max_time", {"limiter": RateLimiter(1, 10), "max_time": 5}, 1),
        "one slot": Case([Reset, Reset, "ok"], [1, 2], options={"concurrency": ConcurrencyLimit(1)}),
    }


def returned():
    return {
        "503": Case([FakeResponse(503), FakeResponse(200)], [1], 200),
        "stays 503": Case([FakeResponse(503), FakeResponse(503)], [1], 503, "max_tries", {"max_tries": 2}),
        "404": Case([FakeResponse(404)], [], 404, "final"),
        "hint": Case([FakeResponse(429, {"retry-after": "3"}), "ok"], [3]),
        "polling": Case(["no", "no", "ok"], [1, 2], options={"retry_if_result": lambda value: value == "no"}),
        "202": Case([FakeResponse(202), "ok"], [1], options={"retry_on": 202}),
        "fallback": Case([Reset], [], "spare", "max_tries", {"max_tries": 1, "fallback": lambda _: "spare"}),
        "no fallback for a bug": Case([KeyError], [], KeyError, "final", {"fallback": lambda _: "spare"}),
        "breaker": Case([FakeResponse(500)], [1], CircuitOpenError, "circuit_open", {"breaker": CircuitBreaker(2)}),
    }


class SkippedWaits:
    """The real clock, which policies know as such, except that it leaps over each wait."""

    def __init__(self, monkeypatch):
        self.sleeps = sleeps = []
        real_asleep = RealClock.asleep

        def asleep(clock, seconds):
            sleeps.append(seconds)
            return real_asleep(clock, 0)

        async def nap(signal, clock, seconds):
            sleeps.append(seconds)

        monkeypatch.setattr(RealClock, "monotonic", staticmethod(lambda: time.monotonic() + sum(sleeps)))
        monkeypatch.setattr(RealClock, "sleep", staticmethod(sleeps.append))
        monkeypatch.setattr(RealClock, "asleep", asleep)
        monkeypatch.setattr(supply, "nap", nap)


@pytest.fixture(params=["fake", "real"])
def clock(request, monkeypatch):
    return request.getfixturevalue("fake_clock") if request.param == "fake" else SkippedWaits(monkeypatch)


def check(case, driver, clock):
    failures, script = [], Script(*case.steps)
    policy = retry_policy(backoff=exponential(jitter=None), on_give_up=failures.append, **case.options)
    if isinstance(case.ends, type):
        error = caught(driver, policy, script)
        assert type(error) is case.ends
        assert failure_of(error).reason == case.reason
    else:
        value = driver(policy, script)
        assert getattr(value, "status", value) == case.ends
        discarded = [step for step in case.steps if isinstance(step, FakeResponse) and step is not value]
        assert all(response.closed for response in discarded)
        assert not getattr(value, "closed", False)
    real_time_counts = "limiter" in case.options and isinstance(clock, SkippedWaits)
    assert clock.sleeps == pytest.approx(case.waits, rel=0.5 if real_time_counts else None)
    assert script.calls == (case.calls or len(case.waits) + 1)
    assert [failure.reason for failure in failures] == ([case.reason] if case.reason else [])


@pytest.mark.parametrize("driver", drivers.ALL)
@pytest.mark.parametrize("name", raised())
def test_raised(name, driver, clock):
    check(raised()[name], drivers.ALL[driver], clock)


@pytest.mark.parametrize("driver", drivers.WITH_RESULTS)
@pytest.mark.parametrize("name", returned())
def test_returned(name, driver, clock):
    check(returned()[name], drivers.WITH_RESULTS[driver], clock)


@pytest.mark.parametrize("driver", drivers.ALL)
def test_key_and_deadline_are_visible_in_every_attempt(driver, fake_clock):
    seen, script = [], Script(Reset, Reset, "ok")

    def work():
        seen.append((current_key(), time_left()))
        return script()

    drivers.ALL[driver](retry_policy(idempotency_key=random_key, max_time=10, backoff=fixed(2)), work)
    assert seen == [(seen[0][0], left) for left in (10, 8, 6)]
    assert time_left() is None


@pytest.mark.parametrize("driver", drivers.ALL)
@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"max_time": 600},
        lambda: {"limiter": RateLimiter(10**9), "breaker": CircuitBreaker(), "budget": RetryBudget()},
    ],
)
def test_on_the_real_clock_as_it_is(driver, options):
    policy, driver = retry_policy(backoff=fixed(0), **options()), drivers.ALL[driver]
    assert driver(policy, Script("ok")) == "ok"
    assert driver(policy, Script(Reset, StatusError(503), "ok")) == "ok"
    error = caught(driver, policy, Script(Reset))
    assert [attempt.number for attempt in failure_of(error).attempts] == [1, 2, 3, 4, 5]
    assert time_left() is None


@pytest.mark.parametrize("driver", drivers.WITH_RESULTS)
def test_responses_on_the_real_clock(driver):
    policy, good = retry_policy(backoff=fixed(0)), FakeResponse(200)
    for _ in range(2):  # the second time, the type is known
        bad = FakeResponse(503)
        assert drivers.WITH_RESULTS[driver](policy, Script(bad, good)) is good
        assert bad.closed
