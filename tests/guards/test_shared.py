"""A limiter in a store that is far away, busy, down, or whose clock is set back."""

import itertools
import json
import time

import pytest

from retry_policy import CircuitBreaker, LimitError, RateLimiter, StoreError, retry_policy
from retry_policy._errors import StoreBusy
from retry_policy._guards.pacing.booking import Order, book
from retry_policy._guards.pacing.even import Pace
from retry_policy.stores import MemoryStore, Row, Space
from tests.support.script import Script, caught


class Troubled(MemoryStore):
    trouble, ahead, updates = Script(None), 0, 0

    def update_many(self, space, steps):
        self.trouble()
        self.updates += 1
        return super().update_many(space, steps)

    def now(self):
        return time.time() + self.ahead


def test_rivals_book_the_next_free_moments_in_one_step_each():
    rule, times = Pace(41, 40, 1, weighted=False), []
    state = rule.initial
    for slots in (1, 3, 16):
        state, (booked, _) = book(state, 100, rule, Order(1, slots, lead=0.5, horizon=60))
        times.append(booked)
    assert times == [[100.5], pytest.approx([101.5, 102.5, 103.5]), pytest.approx([104.5, 105.5, 106.5, 107.5, 108.5])]
    assert book(state, 100, rule, Order(1, 1, lead=0.5, horizon=5)) == (state, ([], pytest.approx(9.5)))


@pytest.mark.parametrize("cost", [None, lambda call: 3])
def test_a_fast_caller_takes_many_permits_in_each_trip(cost, fake_clock):
    policy = retry_policy(limiter=RateLimiter(10**6, cost=cost, name="api", store=(store := Troubled())))
    assert [policy.call(int) for _ in range(5000)] == [0] * 5000
    assert store.updates < 100


def test_a_busy_store_does_not_lift_the_limit(fake_clock, caplog):
    store = Troubled()
    one, other = (retry_policy(limiter=RateLimiter(41, per=40, name="api", store=store)) for _ in "ab")
    one.call(int)
    store.trouble = Script(*[StoreBusy("busy")] * 5, None)
    assert (other.call(fake_clock.monotonic), caplog.text) == (pytest.approx(1), "")


def test_while_the_store_is_down_a_process_keeps_to_its_share(fake_clock):
    store = Troubled()
    policies = [retry_policy(limiter=RateLimiter(41, per=40, name="api", store=store)) for _ in range(4)]
    [policy.call(int) for policy in policies * 10]
    store.trouble = Script(StoreError("down"))
    sent = [policies[0].call(fake_clock.monotonic) for _ in range(6)]
    assert [later - earlier for earlier, later in itertools.pairwise(sent)][1:] == pytest.approx([4] * 4, rel=0.15)


def test_a_clock_that_is_set_back_leaves_no_guard_stuck():
    shared = {"name": "api", "store": (store := Troubled())}
    policy = retry_policy(limiter=RateLimiter(1, per=600, **shared), max_time=5)
    breaker = CircuitBreaker(cooldown=600, **shared)
    policy.call(int), breaker.trip()
    store.ahead = -86400
    assert 0 < caught(policy.call, int).retry_after <= 615
    assert 0 < caught(retry_policy(breaker=breaker).call, int).retry_after <= 600


@pytest.mark.parametrize(
    ("space", "rest", "make"),
    [
        ("pace/api", [0, []], lambda **shared: RateLimiter(5, **shared)),
        ("adaptive/api", [4.0, 0.0, 55, 0, 0, 1, None, 0, [0, 0], [0, 0], 0.0, True], RateLimiter.adaptive),
    ],
)
def test_a_pause_that_was_stored_by_the_first_release_still_holds(space, rest, make):
    state = json.dumps([time.time() + 3600, time.time() + 3600, *rest])
    (store := MemoryStore()).update(Space(space), "", lambda value, now: (Row(state), None))
    error = caught(retry_policy(limiter=make(name="api", store=store)).call, int)
    assert (type(error), error.retry_after > 3000) == (LimitError, True)


def test_only_one_caller_waits_to_find_that_the_store_is_down(fake_clock):
    store = Troubled()
    store.trouble = Script(StoreError("frozen"))
    policy = retry_policy(limiter=[RateLimiter(9, name=name, store=store) for name in "ab"])
    assert ([policy.call(int) for _ in range(3)], store.trouble.calls) == ([0] * 3, 1)
