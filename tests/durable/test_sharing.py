"""Calls that share a record, and pending calls inside pending calls."""

import asyncio
import itertools
from contextvars import Context

import pytest

from retry_policy import (
    Applied,
    CallParked,
    CircuitBreaker,
    PendingQueue,
    RateLimiter,
    StoreError,
    current_key,
    key_from_args,
    retry_policy,
)
from retry_policy._durable import records
from retry_policy.stores import MemoryStore
from tests.support.script import Script, caught
from tests.support.servers import eventually
from tests.support.shop import DEAD, NOTHING, SENT, Shop
from tests.support.timeline import together

pytestmark = pytest.mark.usefixtures("fake_clock")
BY_ORDER = {"idempotency_key": key_from_args("order")}


class TestTwins:
    def test_they_share_a_record_that_a_live_success_clears(self, store):
        shop = Shop(store, *[ConnectionRefusedError] * 5, 1, **BY_ORDER)
        ids = [shop.park("b"), shop.park("a"), shop.park("b"), shop.park("b", 2), shop.park("a")]
        assert [call.id for call in shop.queue] == [ids[0], ids[1], ids[3]] == [ids[2], ids[4], ids[3]]
        assert (shop.send("b"), shop.replay(), [order for order, _ in shop.seen[5:]]) == (1, (2, 0, 0, 0), [*"bab"])

    def test_nothing_is_left_behind(self):
        shop = Shop(store := MemoryStore(), TimeoutError, TimeoutError, 1, **BY_ORDER)
        shop.park(1), shop.queue.drop(shop.park(2)), shop.send(3), shop.replay()
        assert store._rows == {}

    def test_a_doubt_outlasts_a_later_refusal(self, store):
        shop = Shop(store, TimeoutError, ConnectionRefusedError, 1, idempotent=False, **BY_ORDER)
        caught(shop.send, 1), shop.park(1)
        assert (shop.replay(), len(shop.seen)) == (DEAD, 2)

    def test_verify_is_asked_about_it(self, store):
        shop = Shop(store, KeyError, verify=Script(Applied("found")), **BY_ORDER)
        caught(shop.send, 1)
        assert (shop.send(1), len(shop.seen), shop.states()) == ("found", 1, [])

    def test_they_take_turns(self, store, run, fake_clock):
        queue = PendingQueue(store)

        @retry_policy(pending=queue, max_tries=1, **BY_ORDER)
        async def send(order):
            running.append(order), await fake_clock.asleep(5)
            assert running.pop() and not running
            raise ConnectionRefusedError

        running = []
        ends = together(run, fake_clock, *[(0, lambda: send(1))] * 3)
        assert ({error.id for _, error in ends}, len(queue)) == ({queue.list()[0].id}, 1)

    def test_one_that_cannot_wait_is_told_that_the_call_is_kept(self, store):
        shop = Shop(store, 1, max_time=5, **BY_ORDER)
        shop.script = lambda: (type(Context().run(caught, shop.send, 1)), shop.states())
        assert shop.send(1) == (CallParked, [("running", None)])

    def test_a_damaged_record_is_not_joined(self, store):
        shop = Shop(store, TimeoutError, **BY_ORDER)
        shop.edit(shop.park(1), "junk"), shop.park(1)
        assert shop.states() == [("dead", "damaged"), ("parked", "max_tries")]

    @pytest.mark.parametrize("step", [TimeoutError, KeyError])
    def test_a_refused_twin_leaves_the_record_as_it_was(self, step):
        shop = Shop(store := MemoryStore(), step, **BY_ORDER)
        caught(shop.send, 1)
        before, update = shop.queue.list(), store.update_many
        lost = Script(None, StoreError("the reply is lost"), None)
        store.update_many = lambda *args: (update(*args), lost())[0]
        assert (type(caught(shop.send, 1)), shop.queue.list()) == (StoreError, before)

    @pytest.mark.parametrize("turns", range(1, 4))
    def test_one_that_is_cancelled_on_its_way_to_the_store_is_parked(self, store, turns):
        @retry_policy(pending=(queue := PendingQueue(store)), **BY_ORDER)
        async def send(order):
            await asyncio.Event().wait()

        async def main():
            task = asyncio.create_task(send(1))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel(), await asyncio.wait([task])

        asyncio.run(main())
        assert eventually(lambda: [(call.state, call.reason) for call in queue] == [("parked", "interrupted")])


class Checkout:
    def __init__(self, store, inner=None, outer=None):
        self.queue, self.script, self.done = PendingQueue(store), Script(ConnectionRefusedError, None), []
        policy = retry_policy(pending=self.queue, max_tries=1)

        @policy.replace(**inner or {})
        def charge(order):
            self.script(), self.done.append(("charged", current_key()))

        @policy.replace(**outer or {})
        def checkout(order):
            charge(order), self.done.append("shipped")

        self.checkout = checkout

    def states(self):
        return [(call.state, call.reason) for call in self.queue]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_an_outer_call_is_parked_with_its_inner_one_and_each_step_runs_once(store, concurrency):
    shop = Checkout(store)
    assert caught(shop.checkout, 1).id == shop.queue.list()[0].id
    assert shop.states() == [("parked", "inner_parked"), ("parked", "max_tries")]
    key = shop.queue.list()[1].key
    shop.queue.replay(concurrency=concurrency)
    assert (shop.done, shop.states()) == ([("charged", key), "shipped"], [])


@pytest.mark.parametrize("unsafe", ["inner", "outer"])
def test_but_not_if_it_is_unsafe_to_repeat(unsafe):
    shop = Checkout(MemoryStore(), **{unsafe: {"idempotent": False}})
    caught(shop.checkout, 1), shop.queue.replay()
    assert (len(shop.done), shop.states()) == (1, [("dead", "unsafe")])


def test_an_inner_guards_refusal_parks_the_outer_call():
    shop, guarded = Shop(MemoryStore(), 1), retry_policy(breaker=CircuitBreaker())
    shop.script = lambda: guarded.call(int)
    guarded.breaker.trip(), shop.park()
    assert (shop.states(), shop.replay()) == ([("parked", "circuit_open")], NOTHING)


class TestAfterACrash:
    @pytest.fixture(autouse=True)
    def set_up(self, fake_clock):
        self.clock, self.counts = fake_clock, []

    def crash(self, shop):
        """Be what another process sees of one that has died, and replay there."""
        if not self.counts:
            self.counts.append(None), records.live.clear(), self.clock.advance(100)
            self.counts[0] = Context().run(shop.replay)

    @pytest.mark.parametrize(
        ("inner", "outer", "counts", "sent"),
        [
            ({"idempotent": False}, {}, DEAD, 1),
            ({"idempotent": False}, {"verify": lambda call: Applied()}, SENT, 1),
            ({"idempotent": False}, {"idempotent": True}, SENT, 2),
            ({"idempotency_key": key_from_args(namespace="mail")}, {}, SENT, 2),
        ],
    )
    def test_a_replay_knows_of_an_unsafe_inner_call(self, store, inner, outer, counts, sent):
        shop, mail = Shop(store, 1, **outer), Script(None)
        shop.script = lambda: (retry_policy(**inner).call(mail), self.crash(shop))
        shop.send(1)
        assert (self.counts, mail.calls) == ([counts], sent)

    def test_a_call_that_has_been_taken_over_begins_no_unsafe_inner_one(self, store):
        shop, mail = Shop(store, 1), Script(None)
        shop.script = lambda: (self.crash(shop), retry_policy(idempotent=False).call(mail))
        caught(shop.send, 1)
        assert (self.counts, mail.calls) == ([SENT], 1)

    def test_a_call_that_was_waiting_for_its_permit_is_not_in_doubt_and_is_sent_once(self, store):
        shop = Shop(store, 1, idempotent=False, limiter=RateLimiter(1, per=10))
        other = Shop(store, 1, idempotent=False)
        self.clock.sleep = lambda seconds: self.crash(other) if not self.counts else self.clock.advance(seconds)
        shop.send("first")
        shop.park("second")
        assert (self.counts, [order for order, _ in shop.seen + other.seen]) == ([SENT], ["first", "second"])


def test_a_permit_that_went_stale_while_the_store_was_slow_is_taken_again(fake_clock):
    shop = Shop(store := MemoryStore(), 1, limiter=RateLimiter(41, per=40))
    update, delays = store.update_many, Script(0, 0.9, 0)  # the second write is the one after the permit
    store.update_many, shop.script = lambda *args: fake_clock.advance(delays()) or update(*args), fake_clock.monotonic
    assert [shop.send(1), shop.send(2)] == pytest.approx([1, 2])


@pytest.mark.parametrize("failures", [1, 3])
def test_an_inner_call_that_is_made_again_with_other_arguments_is_not_sent_as_well(store, failures, fake_clock):
    charge, stamps = Shop(store, *[ConnectionRefusedError] * failures, 1), itertools.count()

    @charge.policy
    def checkout(order):
        charge.send(order, next(stamps))

    caught(checkout, 1)
    for _ in range(failures + 1):
        charge.replay(), fake_clock.advance(3600)
    assert (charge.script.calls, charge.states()) == (failures + 1, [("dead", "superseded")] * failures)


def test_dropping_an_outer_call_does_not_set_its_inner_one_off(store):
    shop = Checkout(store)
    shop.queue.drop(caught(shop.checkout, 1).id), shop.queue.replay()
    assert (shop.done, shop.states()) == ([], [("dead", "superseded")])
