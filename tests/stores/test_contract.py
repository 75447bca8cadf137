"""What every store must do, and the guards over it."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_policy import CircuitBreaker, CircuitOpenError, LimitError, RateLimiter, retry_policy
from retry_policy.stores import KEEP, Row, Space
from retry_policy.testing import FakeClock, FakeResponse
from tests.support.script import Script, caught

PLAIN, INDEXED = Space("plain"), Space("it's {indexed}", durable=True, indexed=True)


def put(store, space, key, row):
    return store.update(space, key, lambda value, now: (row, value))


@pytest.mark.parametrize("space", [PLAIN, INDEXED])
@pytest.mark.parametrize("text", ["k", "'); DROP TABLE rows; --", "a:b {c} *\r\n\N{SNOWMAN}"])
def test_write_read_delete(store, space, text):
    steps = [KEEP, Row(text, 1), KEEP, Row("2", 1), None, None]
    assert [put(store, space, text, step) for step in steps] == [None, None, text, text, "2", None]


def test_spaces_are_apart(store):
    put(store, Space("a"), "row:b", Row("1"))
    assert [put(store, Space(name), key, KEEP) for name, key in [("b", "row:b"), ("a:row", "b")]] == [None, None]


def test_scan_and_count(store):
    for key, due in {"c": 1.5, "a": 9.0, "d": 2.0, "b": math.inf}.items():
        put(store, INDEXED, key, Row("x", due))
    put(store, INDEXED, "d", None), put(store, INDEXED, "a", Row("y", 8.0))
    assert store.scan(INDEXED, "", 2) == [("a", 8), ("b", math.inf)]
    assert (store.scan(INDEXED, "b", 2), store.scan(INDEXED, "c", 2), store.count(INDEXED)) == ([("c", 1.5)], [], 2)


def test_updates_are_atomic(store):
    def add(_):
        return store.update(PLAIN, "n", lambda value, now: (Row(str(int(value or 0) + 1)), int(value or 0)))

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(400))) == [*range(400)]


@pytest.mark.parametrize("space", [PLAIN, INDEXED])
def test_many_rows_at_once(store, space):
    (
        put(store, space, "kept", Row("1", 1)),
        put(store, space, "gone", Row("2", 1)),
        put(store, space, "old", Row("3", 1)),
    )
    changes = {"old": Row("4", 1), "kept": KEEP, "new": Row("5", 1), "gone": None, "none": None}
    steps = {key: lambda value, now, change=change: (change, value) for key, change in changes.items()}
    assert store.update_many(space, steps) == {"old": "3", "kept": "1", "new": None, "gone": "2", "none": None}
    assert [put(store, space, key, KEEP) for key in changes] == ["4", "1", "5", None, None]


def test_large_rows(store):
    rows = {str(number): Row(str(number) * 3 * 2**20) for number in range(4)}
    store.update_many(PLAIN, {key: lambda value, now, row=row: (row, None) for key, row in rows.items()})
    assert all(put(store, PLAIN, key, None) == row.value for key, row in rows.items())


def test_a_step_that_raises_changes_nothing(store):
    caught(store.update, PLAIN, "k", Script(KeyError))
    assert put(store, PLAIN, "k", KEEP) is None


def test_rows_expire(store):
    for number in range(1100):
        put(store, PLAIN, str(number), Row("x", ttl=0.001 if number else 600))
    assert any(put(store, PLAIN, "1099", KEEP) is None for _ in range(100_000))
    assert put(store, PLAIN, "0", KEEP) == "x"
    assert [put(store, PLAIN, "1099", row) for row in (Row("again"), KEEP)] == [None, "again"]


def test_its_time_is_epoch_time_and_it_reopens(store):
    put(store, PLAIN, "k", Row("x")), store.close()
    assert put(store, PLAIN, "k", KEEP) == "x"
    assert store.now() == pytest.approx(time.time(), abs=600)


def twins(make):
    """The same guard as two processes would build it."""
    return [retry_policy(max_tries=1, **make()) for _ in range(2)]


@pytest.mark.parametrize("options", [{}, {"cost": lambda call: 1}, {"by": lambda call: "secret"}])
def test_a_limiter_is_shared(store, options, fake_clock):
    one, other = twins(lambda: {"limiter": RateLimiter(41, per=40, name="api", store=store, **options)})
    sent = [
        one.call(fake_clock.monotonic),
        asyncio.run(other.acall(fake_clock.monotonic)),
        one.call(fake_clock.monotonic),
    ]
    assert sent == pytest.approx([0, 1, 2])
    assert retry_policy(limiter=RateLimiter(1, name="other", store=store)).call(fake_clock.monotonic) == sent[-1]


@pytest.mark.parametrize("make", [RateLimiter.adaptive, lambda **shared: RateLimiter(100, **shared)])
def test_a_pause_is_shared(store, make, fake_clock):
    one, other = twins(lambda: {"limiter": make(name="api", store=store)})
    one.call(int), one.call(FakeResponse, 429, {"Retry-After": "50"})
    assert type(caught(other.replace(max_retry_after=40).call, int)) is LimitError
    assert 50 <= other.call(fake_clock.monotonic) < 51


def test_permits_fetched_in_batches_keep_the_limit(store, fake_clock):
    policies, sent = twins(lambda: {"limiter": RateLimiter(1000, name="api", store=store)}), []
    for number in range(1300):
        policies[number // 7 % 2].call(lambda: sent.append(fake_clock.monotonic()))
    assert all(last - first > 1 for first, last in zip(sent, sent[1000:], strict=False))
    assert sent[-1] < 1.3 * 1.4


def test_a_breaker_is_shared_and_only_one_probes(store, fake_clock):
    one, other = twins(lambda: {"breaker": CircuitBreaker(2, name="api", store=store)})
    caught(one.call, Script(TimeoutError)), caught(asyncio.run, other.acall(Script(TimeoutError)))
    assert (one.breaker.state, type(caught(one.call, int))) == ("open", CircuitOpenError)
    fake_clock.advance(30)
    with pytest.raises(KeyboardInterrupt):
        other.call(Script(KeyboardInterrupt))
    assert type(one.call(caught, other.call, int)) is CircuitOpenError
    assert other.breaker.state == "closed"


def test_fake_time_stays_out_of_the_shared_state(store):
    breaker = CircuitBreaker(name="api", store=store)
    with FakeClock():
        breaker.trip()
    assert breaker.state == "closed"


@pytest.mark.parametrize("junk", ["junk", "[1]", "7"])
def test_damaged_guard_state_starts_afresh(store, junk):
    put(store, Space("breaker/api"), "", Row(junk))
    assert retry_policy(breaker=CircuitBreaker(name="api", store=store)).call(int) == 0
