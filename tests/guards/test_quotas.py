"""Bulk jobs against servers with quotas, in virtual time."""

import contextlib
import logging

import pytest

from retry_policy import LimitError, RateLimiter, retry_policy
from retry_policy.testing import FakeResponse
from tests.support.quota_jobs import Job, paced, with_estimates
from tests.support.quotas import KINDS, STYLES
from tests.support.script import Script


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("limit", "per", "workers", "hints"), [(10, 5, 8, False), (300, 60, 50, True)])
class TestABulkJob:
    @pytest.fixture(autouse=True)
    def quiet(self, caplog):
        caplog.set_level(logging.ERROR, "retry_policy")

    def test_with_a_known_limit(self, kind, limit, per, workers, hints):
        throttled, lost, time = Job(kind, limit, per, workers, hints, rows=700).run(paced(RateLimiter(limit, per)))
        assert (throttled, lost, time <= 1.03) == (0, 0, True)

    @pytest.mark.parametrize("change", [1, 0.5, 2])
    def test_with_an_unknown_one(self, kind, limit, per, workers, hints, change):
        throttled, lost, time = Job(kind, limit, per, workers, hints, change).run(paced(RateLimiter.adaptive()))
        assert (throttled <= 90, lost, time <= 1.2) == (True, 0, True)


def test_an_adaptive_rate_does_not_climb_while_it_is_not_used(fake_clock):
    policy = retry_policy(limiter=RateLimiter.adaptive())
    for _ in range(2000):
        policy.call(int), fake_clock.advance(10)
    policy.call(int), policy.call(int)
    assert fake_clock.sleeps == [pytest.approx(0.25, rel=0.02)]


def test_an_idle_night_does_not_slow_an_adaptive_limiter(fake_clock):
    policy = retry_policy(limiter=RateLimiter.adaptive())
    policy.call(int), fake_clock.advance(40_000)
    for step in [*[1] * 50, FakeResponse(429), 1]:
        with contextlib.suppress(Exception):
            policy.replace(max_tries=1).call(Script(step))
    policy.call(int)
    assert fake_clock.sleeps[-1] < 0.3


@pytest.mark.parametrize("kind", KINDS[:2])
def test_an_adaptive_limiter_loses_no_row_to_probing_with_one_worker(kind, caplog):
    caplog.set_level(logging.ERROR, "retry_policy")
    assert Job(kind, 300, 60, workers=1, hints=False).run(paced(RateLimiter.adaptive()))[1] == 0


@pytest.mark.parametrize("kind", KINDS)
class TestEachWayOfCounting:
    @pytest.fixture(autouse=True)
    def quiet(self, caplog):
        caplog.set_level(logging.ERROR, "retry_policy")

    @pytest.mark.parametrize("style", STYLES)
    def test_a_reported_allowance_needs_no_throttles(self, kind, style):
        job = Job(kind, 45, 20, 12, True, rows=400, style=style)
        throttled, lost, time = job.run(paced(RateLimiter.adaptive()))
        is_too_coarse = (kind, style) == (KINDS[-1], "GitHub")  # room for two, and a reset in whole seconds
        assert (throttled <= (24 if is_too_coarse else 2), lost, time <= 1.15) == (True, 0, True)

    @pytest.mark.parametrize("trouble", ["stale", "out of order", "absent", "shared"])
    def test_reports_that_mislead(self, kind, trouble):
        job = Job(kind, 45, 20, 12, True, rows=400, style="Discord", trouble=trouble)
        throttled, lost, time = job.run(paced(RateLimiter.adaptive()))
        assert (throttled <= 24, lost, time <= 1.5) == (True, 0, True)

    def test_estimates_that_are_five_times_too_high(self, kind):
        job = Job(kind, 20_000, 60, 30, True, rows=400, tokens=True)
        throttled, lost, time = job.run(paced(with_estimates(job)))
        assert (throttled, lost, time <= 1.2) == (0, 0, True)

    def test_a_stated_limit_on_a_noisy_network(self, kind):
        throttled, lost, time = Job(kind, 10, 1, 20, True, rows=800, jitter=0.04).run(paced(RateLimiter(10)))
        assert (throttled <= 4, lost, time <= 1.15) == (True, 0, True)


def test_a_short_job_does_not_crawl_through_an_hours_allowance(fake_clock):
    policy = retry_policy(limiter=RateLimiter.adaptive())
    for left in range(4999, 4699, -1):
        headers = {"X-RateLimit-Limit": "5000", "X-RateLimit-Remaining": str(left), "X-RateLimit-Reset": "3000"}
        policy.call(FakeResponse, 200, headers)
    assert fake_clock.monotonic() < 5


@pytest.mark.parametrize(("extra", "wait"), [({}, 40), ({"Age": "7"}, 0.2)])
def test_a_success_that_spends_the_allowance_holds_the_next_call(store, extra, wait, fake_clock):
    policy = retry_policy(limiter=RateLimiter.adaptive(name="api", store=store))
    policy.call(FakeResponse, 200, {"RateLimit": "limit=100, remaining=0, reset=40"} | extra)
    assert policy.call(fake_clock.monotonic) == pytest.approx(wait, abs=0.1)


def test_a_reset_that_is_too_far_off_refuses_the_call(fake_clock):
    policy = retry_policy(limiter=RateLimiter.adaptive())
    for left in (1, 0):
        policy.call(FakeResponse, 200, {"RateLimit": f"limit=10, remaining={left}, reset=86400"})
    with pytest.raises(LimitError, match="max_retry_after"):
        policy.call(int)
    assert fake_clock.monotonic() <= 60
