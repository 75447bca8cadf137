"""`TryAgain`, as the user's description of a failure that the library does not know."""

import pickle

import pytest
import requests

from retry_policy import TRANSIENT, CircuitBreaker, RateLimiter, TryAgain, fixed, retry_policy
from tests.support.outcomes import BACKOFF, outcome, wait
from tests.support.script import Script, caught


class Busy(Exception):
    pass


def raised(advice):
    return Script(advice), {}


def from_retry_on(advice):
    return Script(Busy()), {"retry_on": lambda error: advice}


def from_retry_if_result(advice):
    return Script("busy"), {"retry_if_result": lambda result: advice}


@pytest.fixture(params=[raised, from_retry_on, from_retry_if_result])
def given_as(request):
    return request.param


@pytest.mark.parametrize(
    ("advice", "idempotent", "expected"),
    [
        ({}, None, BACKOFF),
        ({"after": 7}, None, 7),
        ({"after": 7, "throttled": True}, False, 7),
        ({"applied": False}, False, BACKOFF),
        ({"applied": True}, None, "unsafe"),
        ({"applied": True, "throttled": True}, False, "unsafe"),
        ({"applied": True}, True, BACKOFF),
    ],
)
def test_each_way_to_give_it(given_as, advice, idempotent, expected):
    fn, options = given_as(TryAgain(**advice))
    assert wait(fn, idempotent=idempotent, **options) == expected


def test_a_throttle_pauses_the_limiter_and_spares_the_breaker(given_as, fake_clock):
    fn, options = given_as(TryAgain(30, throttled=True))
    guarded = retry_policy(max_tries=1, backoff=fixed(0), limiter=RateLimiter(100), breaker=CircuitBreaker(1))
    guarded.replace(fallback=id, **options).call(fn)
    assert guarded.call(Script("ok")) == "ok"
    assert fake_clock.monotonic() >= 30


@pytest.mark.parametrize(("applied", "expected"), [(None, "unsafe"), (False, "retried")])
def test_only_a_plain_no_overrules_a_lost_write(applied, expected, server):
    rules = [TRANSIENT, lambda error: TryAgain(throttled=True, applied=applied)]
    assert outcome(requests.post, server.url("drop"), retry_on=rules) == expected


def test_it_pickles():
    copy = pickle.loads(pickle.dumps(TryAgain(3, throttled=True, applied=False)))
    assert (copy.after, copy.throttled, copy.applied) == (3, True, False)


@pytest.mark.parametrize("option", ["throttled", "applied"])
def test_a_flag_must_be_one(option):
    assert option in str(caught(TryAgain, **{option: "no"}))
