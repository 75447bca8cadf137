"""Random keys under a keyed outer call."""

import asyncio
import contextlib
import contextvars
import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import requests

from retry_policy import (
    PendingQueue,
    RetryPolicyError,
    TryAgain,
    current_key,
    failure_of,
    fixed,
    key_from_args,
    random_key,
    retry_policy,
)
from retry_policy.stores import MemoryStore
from tests.support.script import Script, caught

PLAIN = retry_policy(max_tries=3, backoff=fixed(0))
KEYED = PLAIN.replace(idempotency_key=random_key)
ONCE = PLAIN.replace(max_tries=1)
INNER = KEYED.replace(max_tries=1)


class Shop:
    """Records each charge's argument and key, and fails the first few charges of some orders."""

    def __init__(self, error=TimeoutError, **failures):
        self.seen, self.failures, self.error = [], failures, error
        self.charge = INNER(self.send)

    def send(self, order, *more):
        self.seen.append((order, current_key()))
        if self.failures.get(order):
            self.failures[order] -= 1
            raise self.error

    def keys(self, order):
        return len({key for seen, key in self.seen if seen == order})


def test_derived_keys_are_the_same_in_every_release():
    outer = retry_policy(idempotency_key=lambda call: "outer")
    assert outer.call(KEYED.call, current_key) == "23354d52-97d1-899a-8790-c1230ac53777"


def test_they_follow_from_the_outer_key():
    shop = Shop()
    outer = retry_policy(idempotency_key=key_from_args("job", namespace="n"))(lambda job: shop.charge("a"))
    for job in (1, 1, 2):
        outer(job)
    assert shop.seen[0] == shop.seen[1] != shop.seen[2]


@pytest.mark.parametrize("layers", [(KEYED,), (KEYED, ONCE), (INNER, PLAIN), (KEYED, INNER)], ids=range(4))
def test_equal_calls_get_keys_of_their_own_and_keep_them_whichever_layer_retries(layers):
    shop = Shop(b=2)

    def call():
        return [shop.charge(order) for order in "aab"]

    for layer in reversed(layers):
        call = layer(call)
    call()
    assert (len(shop.seen), shop.keys("a"), shop.keys("b")) == (9, 2, 1)


def test_in_other_tasks_and_threads_too():
    shop = Shop(a=1, b=1)

    @KEYED
    async def outer():
        await asyncio.gather(*(asyncio.to_thread(shop.charge, order) for order in "ab"), return_exceptions=True)
        if len(shop.seen) == 2:
            raise TryAgain

    asyncio.run(outer())
    assert (len(shop.seen), shop.keys("a"), shop.keys("b")) == (4, 1, 1)


def test_but_a_thread_without_the_context_stops_the_outer_policy():
    shop = Shop(a=1)
    with ThreadPoolExecutor(1) as pool:
        error = caught(KEYED.call, lambda: pool.submit(contextvars.Context().run, shop.charge, "a").result())
    assert (failure_of(error).reason, len(shop.seen)) == ("unsafe", 1)


def test_and_so_does_an_unkeyed_call_around_the_keyed_one():
    shop = Shop(ConnectionRefusedError, b=1)
    error = caught(PLAIN.call, INNER.call, lambda: [shop.charge(order) for order in "ab"])
    assert (failure_of(error).reason, len(shop.seen)) == ("unsafe", 2)


@pytest.mark.parametrize(("outer", "calls"), [(PLAIN, 1), (KEYED, 2)])
def test_a_keyed_block_is_repeated_only_under_a_keyed_call(outer, calls):
    shop = Shop(a=1)

    def block():
        for attempt in INNER:
            with attempt:
                shop.send("a")

    with contextlib.suppress(TimeoutError):
        outer.call(block)
    assert (len(shop.seen), shop.keys("a")) == (calls, 1)


class Account:
    def __init__(self, shop, name):
        self.shop, self.name = shop, name

    def __eq__(self, other):
        return self.name == other.name

    def charge(self):
        self.shop.send(self.name)


@pytest.mark.parametrize(
    "way",
    [
        lambda shop, name: INNER.call(Account(shop, name).charge),
        lambda shop, name: INNER.call(Account.charge, Account(shop, name)),
        lambda shop, name: INNER.call(lambda: shop.send(name)),
    ],
)
def test_calls_that_differ_in_what_has_no_stable_form_keep_their_keys_in_any_order(way):
    shop = Shop()

    @KEYED
    def outer():
        for name in "cba" if shop.seen else "abc":
            way(shop, name)
        if len(shop.seen) == 3:
            raise TryAgain

    outer()
    assert (len(shop.seen), len(set(shop.seen)), len({key for _, key in shop.seen})) == (6, 3, 3)


def test_thousands_of_objects_are_matched_in_any_order_without_comparing_all_pairs():
    comparisons, keys = itertools.count(), []

    class Row(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            return next(comparisons) >= 0 and int(self) == int(other)

    @KEYED
    def outer():
        rows = reversed(range(2000)) if keys else range(2000)
        keys.append({row: INNER.call(lambda _: current_key(), Row(row)) for row in rows})
        if len(keys) == 1:
            raise TryAgain

    outer()
    assert (keys[0], next(comparisons)) == (keys[1], 2000)


@pytest.mark.parametrize("client", [requests.Session, lambda: httpx.Client(verify=False)])
def test_a_client_that_is_built_again_does_not_change_the_key(client):
    shop = Shop(a=2)
    KEYED.call(lambda: shop.charge("a", client()))
    assert (len(shop.seen), shop.keys("a")) == (3, 1)


@pytest.mark.parametrize("changing", [object, itertools.count().__next__], ids=["object", "timestamp"])
class TestACallThatMatchesNoneBeforeIt:
    def test_is_not_sent_if_one_of_them_may_have_been_applied(self, changing, caplog):
        shop = Shop(a=1)
        error = caught(KEYED.call, lambda: shop.charge("a", changing()))
        assert (isinstance(error, RetryPolicyError), failure_of(error).reason, len(shop.seen)) == (True, "unsafe", 1)
        assert "key_from_args" in str(error)
        assert "matches none" in caplog.text

    def test_nor_if_one_succeeded(self, changing):
        shop = Shop()
        caught(KEYED.call, lambda: shop.charge("a", changing()) or Script(ConnectionRefusedError)())
        assert len(shop.seen) == 1

    def test_is_sent_if_they_were_turned_away(self, changing):
        shop = Shop(ConnectionRefusedError, a=2)
        KEYED.call(lambda: shop.charge("a", changing()))
        assert len(shop.seen) == 3

    def test_or_verify_has_ruled_them_out(self, changing):
        shop = Shop(a=2)
        KEYED.replace(verify=lambda call: None).call(lambda: shop.charge("a", changing()))
        assert len(shop.seen) == 3

    def test_or_they_have_been_repeated(self, changing):
        shop = Shop(a=1)
        KEYED.call(lambda: [shop.charge("a"), shop.charge("b", changing())])
        assert [order for order, _ in shop.seen] == ["a", "a", "b"]


def test_after_a_refusal_a_rebuilt_object_gets_the_key_that_a_replay_would_give_it():
    shop = Shop(ConnectionRefusedError, a=2)
    KEYED.call(lambda: shop.charge("a", object()))
    assert shop.keys("a") == 1


def test_a_step_with_a_key_of_its_own_may_be_skipped_in_the_retry():
    shop, done = Shop(b=1), set()
    step = ONCE.replace(idempotency_key=key_from_args("order", namespace="n"))(lambda order: shop.charge(order))

    @KEYED
    def outer():
        for order in sorted({"a", "b", "c"} - done):
            step(order)
            done.add(order)

    outer()
    assert ([order for order, _ in shop.seen], shop.keys("b")) == (["a", "b", "b", "c"], 1)


def test_a_plain_function_and_the_coroutine_that_it_returns_are_one_attempt():
    shop = Shop()

    async def rest():
        shop.charge("a")

    asyncio.run(KEYED.call(lambda: shop.charge("a") or rest()))
    assert shop.keys("a") == 2


def test_verify_cannot_rule_out_a_parked_call_whose_key_a_repeat_would_change():
    parking = INNER.replace(pending=PendingQueue(MemoryStore()), fallback=id)

    @parking
    def charge():
        raise ConnectionRefusedError

    error = caught(
        PLAIN.replace(verify=lambda call: None).call, INNER.call, lambda: charge() and Script(TimeoutError)()
    )
    assert (failure_of(error).reason, len(parking.pending)) == ("unsafe", 1)
