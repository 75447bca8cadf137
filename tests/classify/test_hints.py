import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import exponential, fixed, parse_retry_after, retry_policy
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.script import Script, StatusError

NOW = 1_800_000_000  # Fri, 15 Jan 2027 08:00:00 GMT


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(form, 45) for form in ("45", " 45\t", "45.0", "45.", "+45", "045", '"45"', b"45", 45, 45.0)],
        *[(form, 90) for form in ("90s", "90 S", "1m30s", "1m 30s", "1.5m", "90 seconds", "90000ms", "1.5 min")],
        *[(form, 0) for form in ("0", "0s", "1700000000", "Fri, 15 Jan 2027 07:00:00 GMT")],
        (".25", 0.25),
        ("2h", 7200),
        ("1d1h", 90000),
        ("500us", 0.0005),
        ("500\N{MICRO SIGN}s", 0.0005),
        ("7ns", 7e-9),
        ("31d", 31 * 86400),
        ("1000000000", 0),
        ("1800000075", 75),
        ("1800000075.5", 75.5),
        ("1800000075000", 75),
        ("1000000000000", 0),
        ("5, 75,20", 75),
        ("soon, 3", 3),
        ("Fri, 15 Jan 2027 08:01:15 GMT", 75),
        ("fri,  15 JAN 2027 08:01:15 gmt", 75),
        ("15 Jan 2027 08:01:15 UTC", 75),
        ("Fri, 15 Jan 2027 10:01:15 +0200", 75),
        ("Friday, 15-Jan-27 08:01:15 GMT", 75),
        ("Fri Jan 15 08:01:15 2027", 75),
        ("Fri, 15 Jan 2027 08:00:05 GMT, Fri, 15 Jan 2027 08:01:15 GMT, 9", 75),
        ("2027-01-15T08:01:15Z", 75),
        ("2027-01-15t08:01:15.5z", 75.5),
        ("2027-01-15 09:01:15+01:00", 75),
        ("2027-01-15T08:01:15", 75),
        ("Saturday, 15-Jan-78 08:00:00 GMT", 0),
        ("5" + " " * 1023, 5),
    ],
)
def test_forms(value, seconds):
    assert parse_retry_after(value, now=NOW) == pytest.approx(seconds)


@pytest.mark.parametrize(
    "value",
    [
        None,
        "",
        " ",
        "later",
        "-3",
        "-3s",
        "NaN",
        "inf",
        math.nan,
        "1_0",
        "\N{ARABIC-INDIC DIGIT THREE}",
        "5 apples",
        "5s!",
        "1.2.3",
        "9" * 400,
        "Fri, 45 Jan 2027 08:00:00 GMT",
        "2027-13-01",
        "31d1s",
        "999999999",
        "Friday, 15-Jan-77 08:00:00 GMT",
        True,
        object(),
        "5" + " " * 1024,
    ],
)
def test_unreadable(value):
    assert parse_retry_after(value, now=NOW) is None


def test_now_defaults_to_the_present():
    assert 0 < parse_retry_after(str(time.time() + 3600)) <= 3600


def test_the_local_time_zone_does_not_matter(monkeypatch):
    monkeypatch.setenv("TZ", "XXX-9")
    time.tzset()
    try:
        assert parse_retry_after("Fri Jan 15 08:01:15 2027", now=NOW) == 75
    finally:
        monkeypatch.undo()
        time.tzset()


@given(st.text() | st.binary() | st.floats() | st.integers() | st.text("0123456789.,:-+ smhTZGMJanFri"))
def test_the_parser_never_raises(value):
    wait = parse_retry_after(value, now=NOW)
    assert wait is None or 0 <= wait < math.inf


@pytest.mark.parametrize("unit", ["9", "1s", "1,", "Mon, ", " ", "(", "1."])
def test_a_megabyte_of_junk_is_refused_unread(unit):
    assert parse_retry_after(unit * 2**20) is None


class At(FakeClock):
    def time(self):
        return NOW + self.monotonic()


BACKOFF, FINAL = [0.125], []
SKEWED = "Fri, 15 Jan 2027 05:00:00 GMT"


def allowances(**each):
    words = ("limit", "remaining", "reset")
    return {f"x-ratelimit-{word}-{name}": str(each[name][place]) for name in each for place, word in enumerate(words)}


@pytest.mark.parametrize("raised", [False, True])
@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {"RETRY-AFTER": "9"}, [9]),
        (429, {b"Retry-After ": b"9"}, [9]),
        (429, {"Retry-After": "9", "retry-after": "11"}, [11]),
        (429, {"Retry-After": "120"}, [120]),
        (429, {"Retry-After": "120.5"}, FINAL),
        *[
            (429, {name: "2500", "Retry-After": "9"}, [2.5])
            for name in ("Retry-After-Ms", "x-ms-retry-after-ms", "x-amz-retry-after")
        ],
        (429, {"retry-after-ms": "100, 300"}, [0.3]),
        *[(429, {"retry-after-ms": junk, "Retry-After": "9"}, [9]) for junk in ("0", "x", "9" * 400)],
        *[(503, {"Retry-After": junk}, BACKOFF) for junk in ("0", "", "later", "9" * 2**20)],
        (503, {"Date": SKEWED, "Retry-After": "Fri, 15 Jan 2027 05:00:33 GMT"}, [33]),
        (503, {"Date": "junk", "Retry-After": "Fri, 15 Jan 2027 08:00:33 GMT"}, [33]),
        (429, {"Date": SKEWED, "X-RateLimit-Reset": str(NOW - 10800 + 33)}, [33]),
        (429, {"X-RateLimit-Reset": "17"}, [17]),
        (429, {"X-RateLimit-Reset": "17", "Retry-After": "4"}, [4]),
        (429, {"X-RateLimit-Reset": "17", "Retry-After": "0"}, BACKOFF),
        (429, {"X-RateLimit-Reset": "17", "X-RateLimit-Remaining": "3"}, [17]),
        (429, {"X-RateLimit-Reset": "3000", "X-RateLimit-Remaining": "3"}, BACKOFF),
        (429, {"x-user-limit-24hour-remaining": "0", "x-user-limit-24hour-reset": str(NOW + 99)}, [99]),
        (429, allowances(tokens=(9000, 200, "59s"), requests=(500, 499, "120ms")), [59]),
        (429, allowances(tokens=(9000, 8000, "59s"), requests=(500, 1, "2s")), [2]),
        (429, {"X-Rate-Limit-Reset": str(NOW + 17), "X-Rate-Limit-Remaining": "0"}, [17]),
        (429, {"X-RateLimit-Reset": str((NOW + 17) * 1000)}, [17]),
        (429, {"X-RateLimit-Reset-Ms": "1700"}, [1.7]),
        (429, {"X-RateLimit-Reset-Ms": "1700", "X-RateLimit-Remaining": "5"}, [1.7]),
        (429, {"X-RateLimit-Reset-Ms": str((NOW + 17) * 1000)}, [17]),
        (
            429,
            {"X-RateLimit-Reset": str(NOW + 99), "X-RateLimit-Reset-After": "1.5", "X-RateLimit-Remaining": "0"},
            [1.5],
        ),
        (429, {"X-RateLimit-Reset-After": "1.5", "X-RateLimit-Remaining": "2"}, [1.5]),
        (429, {"RateLimit-Remaining": "0", "RateLimit-Reset": "17", "RateLimit-Limit": "100"}, [17]),
        (429, {"RateLimit": '"day";r=40;t=90, "burst";r=0;t=6'}, [6]),
        (429, {"RateLimit": "day; A=0; W=90, burst;a=0;w=6"}, [90]),
        (429, {"RateLimit": "day;a=3;w=90"}, [90]),
        (429, {"RateLimit": "limit=10, remaining=0, reset=8"}, [8]),
        (429, {"RateLimit": "limit=10, remaining=4, reset=8"}, [8]),
        (429, {"RateLimit-Policy": '"burst";q=100;w=60', "X-Reset": "9"}, BACKOFF),
        (
            429,
            {
                "x-ratelimit-remaining-tokens": "0",
                "x-ratelimit-reset-tokens": "1m2s",
                "x-ratelimit-remaining-requests": "7",
                "x-ratelimit-reset-requests": "100s",
            },
            [62],
        ),
        (
            429,
            {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "2s", "x-ratelimit-reset-day": "100s"},
            [2],
        ),
        (
            429,
            {"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": "2027-01-15T08:00:21Z"},
            [21],
        ),
        (429, {"x-ratelimit-remaining-tokens": "-1", "x-ratelimit-reset-tokens": "0"}, BACKOFF),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(NOW + 50)}, [50]),
        (403, {"x-ratelimit-remaining": "0"}, BACKOFF),
        (403, {"Retry-After": "8"}, [8]),
        (403, {"x-ratelimit-remaining": "77", "x-ratelimit-reset": str(NOW + 50)}, FINAL),
        (403, {"x-ratelimit-reset": "50"}, FINAL),
        (502, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "50"}, BACKOFF),
        (503, {"X-Should-Retry": " False"}, FINAL),
        (500, {"Stripe-Should-Retry": "false"}, FINAL),
        (500, {"x-should-retry": "maybe"}, BACKOFF),
        (409, {"Stripe-Should-Retry": "true"}, BACKOFF),
        *[(status, {"x-should-retry": "true"}, FINAL) for status in (200, 400, 401)],
        *[(status, {"Retry-After": "5"}, FINAL) for status in (301, 400, 404, 409)],
    ],
    ids=lambda value: str(value)[:60],
)
def test_responses(status, headers, waits, raised):
    clock = At()
    try:
        first = (StatusError if raised else FakeResponse)(status, headers)
        retry_policy(backoff=fixed(0.125), clock=clock).call(Script(first, "ok"))
    except StatusError:
        pass
    assert clock.sleeps == waits


@given(
    st.floats(0.001, 120), st.integers(), st.sampled_from([None, "full", "equal", "decorrelated", 1]), st.floats(1, 2)
)
def test_no_wait_undercuts_a_hint(hint, seed, jitter, room):
    clock, hint = FakeClock(seed), round(hint, 3)
    policy = retry_policy(backoff=exponential(cap=2, jitter=jitter), clock=clock, max_time=hint * room)
    policy.call(Script(FakeResponse(429, {"Retry-After": f"{hint:.3f}"}), "ok"))
    (wait,) = clock.sleeps
    assert hint <= wait <= min(hint * (1.1 if jitter else 1), hint * room, 120)


def test_jitter_spreads_callers_who_got_the_same_hint(fake_clock):
    retry_policy(max_tries=200).call(Script(FakeResponse(429, {"Retry-After": "10"})))
    assert 10 <= min(fake_clock.sleeps) < 10.1
    assert 10.9 < max(fake_clock.sleeps) <= 11


@pytest.mark.parametrize(
    ("options", "reason"), [({"max_retry_after": 59}, "max_retry_after"), ({"max_time": 59}, "max_time")]
)
def test_a_hint_that_is_too_long_is_reported(options, reason, fake_clock, caplog):
    with pytest.raises(StatusError, match=reason):
        retry_policy(on_give_up=(failures := []).append, **options).call(
            Script(StatusError(429, {"Retry-After": "60"}))
        )
    assert [(failure.reason, failure.retry_after) for failure in failures] == [(reason, 60)]
    assert "asked to wait 60 s" in caplog.text
    assert fake_clock.sleeps == []


def test_a_two_digit_year_is_read_against_now():
    assert parse_retry_after("Sunday, 01-Jan-90 00:00:10 GMT", now=3_786_912_000) == 10  # in 2090


def test_max_retry_after_may_be_off(fake_clock):
    retry_policy(max_retry_after=None, backoff=fixed(1)).call(Script(StatusError(429, {"Retry-After": "9000"}), "ok"))
    assert fake_clock.sleeps == [9000]
