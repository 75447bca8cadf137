"""What the body of a refusal says, and how long a throttle waits when nothing does."""

import json
from datetime import timedelta

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import CallParked, CircuitBreaker, PendingQueue, RateLimiter, TryAgain, retry_policy
from retry_policy.stores import MemoryStore
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.outcomes import BACKOFF, outcome, wait
from tests.support.script import Script, StatusError, caught


def answer(status, body, headers=None):
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    return Script(httpx.Response(status, content=content, headers=headers))


def google(quota, delay):
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay},
    ]
    return {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": details}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (google("GenerateRequestsPerMinutePerProject", "37s"), 37),
        (google("GenerateRequestsPerMinutePerProject", "0.5s"), 0.5),
        ({"ok": False, "parameters": {"retry_after": 30}}, 30),
        ({"message": "You are being rate limited.", "retry_after": 6.5, "global": False}, 6.5),
        ({"retryAfterMs": 1500}, 1.5),
        ({"retry_after_ms": 1500}, 1.5),
        ({"retryAfterSeconds": "12"}, 12),
        ({"Retry-After": "12"}, 12),
        ({"error": json.dumps(google("PerMinute", "37s"))}, 37),
        ("Rate limit reached: Limit 30000, Used 29800. Please try again in 20s.", 20),
        ("Please try again in 1m7.5s.", 67.5),
        ("Please try again in 644ms.", 0.644),
        ("PLEASE RETRY AFTER 9 SECONDS", 9),
        ("Limit of 30000 tokens in 60 seconds. Request 17 of 20.", BACKOFF),
        ("try again in 3 different regions", BACKOFF),
        ("Try again in 1 minute and 30 seconds", 90),
        ("Please wait 30 seconds before retrying", 30),
        ("Request was throttled. Expected available in 56 seconds.", 56),
        ({"description": "Too Many Requests: retry after 35"}, 35),
        ("retry after 3 failed logins", BACKOFF),
        ("The limit resets in ~8s", 8),
        ("This key is limited to 1000 API calls / month", "quota_spent"),
        ({"retry_after": -1}, BACKOFF),
        ({"retry_after": 10**8}, BACKOFF),
        ({"retry_after": 600}, "max_retry_after"),
        (google("GenerateRequestsPerDayPerProject", "20s"), "quota_spent"),
        ({"error": {"code": "insufficient_quota"}}, "quota_spent"),
        ("Rate limit reached on tokens per day (TPD). Please try again in 1h2m3s.", "quota_spent"),
        ("Rate limit reached on tokens per day (TPD). Please try again in 8s.", 8),
        ("You have exceeded your daily request limit", "quota_spent"),
        ("The limits are 60 per minute and 1000 per day", BACKOFF),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_the_body_of_a_429(body, expected):
    assert wait(answer(429, body)) == expected


def test_a_header_comes_before_the_body():
    assert wait(answer(429, {"retry_after": 30}, {"Retry-After": "4"})) == 4


def test_the_allowance_that_the_body_names_is_waited_for():
    headers = {"x-ratelimit-reset-tokens": "9s", "x-ratelimit-reset-requests": "50s"}
    headers |= {"x-ratelimit-remaining-tokens": "900", "x-ratelimit-remaining-requests": "1"}
    assert wait(answer(429, "too many tokens", headers)) == 9


@pytest.mark.parametrize("after", [30, timedelta(seconds=30), "30"])
def test_a_wait_on_an_unknown_sdks_error(after):
    error = StatusError(429)
    error.retry_after = after
    assert wait(Script(error)) == 30


@pytest.mark.parametrize(
    ("status", "body", "headers", "expected"),
    [
        (403, {"error": {"errors": [{"reason": "dailyLimitExceeded"}]}}, {}, "quota_spent"),
        (403, {"message": "You have exceeded a secondary rate limit"}, {}, 60),
        (403, {"message": "Forbidden", "retry_after": 5}, {}, "final"),
        (409, {}, {"Link": '<https://example.com/idempotency>; rel="describedby"'}, BACKOFF),
        (409, {"errorCode": "704"}, {"Transient-Error": "true"}, BACKOFF),
        (409, {"message": "this name is in use"}, {}, "final"),
        (422, {"message": "idempotency key in use with another body"}, {}, "final"),
    ],
)
def test_other_refusals(status, body, headers, expected):
    assert wait(answer(status, body, headers)) == expected


def test_a_spent_quota_is_answered_by_the_fallback():
    spent = answer(429, google("PerModelPerDay", "20s"))
    assert (retry_policy(fallback=lambda failure: failure.reason).call(spent), spent.calls) == ("quota_spent", 1)


@pytest.mark.parametrize(
    ("predicate", "expected"), [(lambda response: TryAgain(60), 60), (bool, "quota_spent"), (len, "quota_spent")]
)
def test_a_predicate_may_ask_to_wait_for_a_returned_quota(predicate, expected):
    assert wait(answer(429, {"code": "insufficient_quota"}), retry_if_result=predicate) == expected


def test_a_spent_quota_parks_a_pending_call():
    spent, queue = answer(429, {"code": "insufficient_quota"}), PendingQueue(MemoryStore())

    @retry_policy(pending=queue)
    def summarize(text):
        return spent()

    assert (type(caught(summarize, "text")), spent.calls) == (CallParked, 1)


@pytest.mark.parametrize("seconds_left", [1, 30, 60])
def test_the_bare_decorator_outlasts_a_quota_by_the_minute(seconds_left):
    for seed in range(200):
        with FakeClock(seed) as clock:
            quota = retry_policy(lambda clock: FakeResponse(429 if clock.monotonic() < seconds_left else 200))
            assert quota(clock).status == 200


def test_the_waits_of_a_throttle_with_no_hint(fake_clock):
    retry_policy().call(Script(FakeResponse(429)))
    ratios = [slept / step for slept, step in zip(fake_clock.sleeps, (1, 4, 16, 40), strict=True)]
    assert 1 <= min(ratios) < max(ratios) <= 1.25


def test_a_limiter_keeps_the_usual_backoff(fake_clock):
    retry_policy(limiter=RateLimiter(1000)).call(Script(FakeResponse(429)))
    assert sum(fake_clock.sleeps) < 20


@pytest.mark.parametrize(("status", "state"), [(409, "closed"), (404, "closed"), (429, "closed"), (408, "open")])
def test_no_4xx_but_408_counts_against_the_breaker(status, state, fake_clock):
    breaker = CircuitBreaker(2)
    retry_policy(retry_on=status, breaker=breaker, max_tries=2).call(Script(FakeResponse(status)))
    assert breaker.state == state


def test_a_predicate_is_not_asked_about_a_gateways_page():
    assert outcome(answer(503, "<html>"), retry_if_result=lambda response: response.json()["pending"]) == "retried"


def test_a_200_that_a_predicate_matches_is_a_throttle_if_its_allowance_is_spent():
    body, spent = {"errors": [{"type": "RATE_LIMITED"}]}, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "50"}
    options = {"retry_if_result": lambda response: "errors" in response.json(), "idempotent": False}
    assert wait(answer(200, body, spent), **options) == 50
    assert wait(answer(200, {"errors": ["other"]}, spent), **options) == "unsafe"
    assert wait(answer(200, {"data": 1}, spent), **options) is None


PIECES = ["retry_after", "retryDelay", "try again in ", '":', " ", "9", ".", "ms", "s", "per day", "daily ", "\\", "{"]
BODIES = st.binary() | st.lists(st.sampled_from(PIECES)).map("".join)
NAMES = ["retry-after", "ratelimit", "date", "link", "x-ratelimit-reset", "x-ratelimit-remaining", "x-quota-reset-ms"]
HEADERS = st.dictionaries(st.sampled_from(NAMES), st.text() | st.text('0123456789.,;="rtaw sm-'))
PARSED = st.recursive(
    st.none() | st.floats() | st.integers() | BODIES,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(PIECES) | st.integers(), inner),
)


def refusal(status, body, headers=None):
    response = FakeResponse(status, headers)
    response.body = body
    return Script(response)


@given(st.sampled_from([403, 409, 429, 503]), PARSED, HEADERS)
def test_the_readers_never_raise(status, body, headers):
    found = wait(refusal(status, body, headers))
    assert found in ("final", "quota_spent", "max_retry_after") or 0 < found <= 120


@given(st.sampled_from([408, 500, 502, 503, 504]), BODIES, st.integers(1, 100))
def test_a_number_in_a_body_that_is_no_throttle_is_never_a_wait(status, junk, number):
    assert wait(refusal(status, [{"retry_after": number}, f"try again in {number}s", junk])) == BACKOFF


@pytest.mark.parametrize(
    "unit", ["9", "retry_after", "try again in 9", "daily a", " ", '"', "r=1;", "\\", "a" * 19 + " "]
)
def test_only_the_start_of_a_megabyte_of_junk_is_read(unit):
    junk = unit * (2**20 // len(unit)) + " try again in 7s"
    for body in (junk, junk.encode(), [junk] * 2**10, dict.fromkeys(range(2**16), junk)):
        assert wait(refusal(429, body, dict.fromkeys(NAMES, junk))) == BACKOFF
