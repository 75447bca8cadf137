import asyncio
import collections
import dataclasses
import datetime as dt
import enum
import functools
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy import Call, current_key, key_from_args, random_key, retry_policy
from retry_policy.testing import FakeClock
from tests.support.script import Script

KEYED = retry_policy(idempotency_key=random_key)


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Order:
    id: object


class Model(pydantic.BaseModel):
    cents: int


def key(value):
    return key_from_args("value", namespace="n")(Call("f", {"value": value}))


def test_keys_are_the_same_in_every_release():
    assert key("order-1") == "a8a538c6-2b2b-85ab-86f2-082bfde8ae2b"
    mixed = {"b": (1, 2.5, None), "a": {Decimal("1.50"), b"x"}, "c": {1: dt.datetime(2027, 1, 2, tzinfo=dt.UTC)}}
    assert (
        key([mixed, uuid.UUID(int=1), dt.date(2027, 1, 2), Order(Colour.RED)]) == "0323c6a7-0cfe-8059-973a-cbad95701127"
    )
    assert key_from_args()(Call("shop.charge", {"b": 2, "a": 1})) == "e23993d0-d1bd-8f87-a718-e756ac7569ed"


def test_different_values_give_different_keys():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        (1,),
        {1},
        Decimal(1),
        Decimal(10),
        Decimal(-1),
        {"1": 1},
        {1: 1},
        None,
        "None",
    ]
    values += [Model(cents=1), Model(cents=2)]
    values += ["red", Colour.RED, Order(1), Order("1"), {"id": 1}, ["a", "b"], ["ab"], Path("1"), float("nan")]
    values += [{"$": "tuple", "v": [1]}, dt.datetime(2027, 1, 1), dt.datetime(2027, 1, 1, tzinfo=dt.UTC)]
    assert len({key(value) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({1: 1, "b": 2}, {"b": 2, 1: 1}),
        ({0, 8}, {8, 0}),
        (collections.defaultdict(int, a=1, b=2), collections.defaultdict(int, b=2, a=1)),
        (collections.namedtuple("Pair", "a b")(1, 2), (1, 2)),
        (Model(cents=1), Model(cents="1")),
        (Decimal("1.50"), Decimal("1.5")),
        (Decimal("100"), Decimal("1e2")),
        (Decimal("0.00"), Decimal("-0")),
        (dt.datetime.fromisoformat("2027-01-01T12:00Z"), dt.datetime.fromisoformat("2027-01-01T14:00+02:00")),
    ],
)
def test_equal_values_give_the_same_key(one, other):
    assert key(one) == key(other)


def test_values_with_no_stable_form_are_refused():
    loop = []
    loop += [loop, loop]
    for value in (object(), [print], iter([]), loop):
        with pytest.raises((TypeError, ValueError), match="key_from_args can't use 'value'"):
            key(value)


def test_how_an_argument_is_passed_does_not_matter():
    @retry_policy(idempotency_key=key_from_args("order", "currency"))
    def charge(order, currency="EUR", *rest, note=None, **more):
        return current_key()

    assert charge(1) == charge(order=1) == charge(1, "EUR", 5, note="x", other=2) == charge(currency="EUR", order=1)
    assert len({charge(1), charge(2), charge(1, "USD")}) == 3


def test_namespaces_and_names():
    def one(a):
        return current_key()

    def other(**kwargs):
        return current_key()

    own, shared = (retry_policy(idempotency_key=key_from_args("a", namespace=n)) for n in (None, "shared"))
    assert own.call(one, 1) != own.call(other, a=1)
    assert shared.call(one, 1) == shared.call(other, a=1) == shared.call(lambda a: current_key(), 1)
    assert own.call(functools.partial(one, 1)) == own.call(one, 1) != own.call(functools.partial(one, 2))
    assert own(retry_policy(functools.partial(one)))(1)
    with pytest.raises(TypeError, match="namespace"):
        own.call(lambda a: a, 1)
    with pytest.raises(TypeError, match="no argument named 'a'"):
        own.call(other, b=1)
    with pytest.raises(TypeError, match="no arguments"):
        retry_policy(idempotency_key=key_from_args()).call(other)


@given(st.integers(1, 20), st.integers(0, 4))
def test_a_key_is_constant_within_a_call_and_distinct_between_calls(calls, failures):
    @KEYED
    async def work(seen):
        await asyncio.sleep(0)
        seen.append(current_key())
        if len(seen) <= failures:
            raise TimeoutError
        return seen

    async def main():
        return await asyncio.gather(*(work([]) for _ in range(calls)))

    with FakeClock():
        keys = asyncio.run(main())
    assert all(seen == [seen[0]] * (failures + 1) for seen in keys)
    assert len({seen[0] for seen in keys}) == calls
    assert uuid.UUID(keys[0][0]).version == 4


def test_threads_have_their_own_keys():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(KEYED(lambda _: current_key()), range(200)))) == 200


def test_the_provider_runs_once(fake_clock):
    provider = Script("k")
    retry_policy(idempotency_key=provider).call(Script(TimeoutError, "ok"))
    assert provider.calls == 1


@pytest.mark.parametrize("bad", ["", " ", None, 7])
def test_a_bad_key_stops_the_call_before_it_starts(bad):
    with pytest.raises((TypeError, ValueError), match="idempotency_key"):
        retry_policy(idempotency_key=lambda call: bad).call(script := Script("ok"))
    assert script.calls == 0


def test_the_parameter_is_filled_unless_the_caller_did():
    policy = retry_policy(idempotency_key=lambda call: "ours")

    @policy
    def either(a, idempotency_key=None):
        return idempotency_key, current_key()

    ours, theirs = ("ours", "ours"), ("theirs", "theirs")
    assert either(1) == either(1, None) == either(1, idempotency_key=None) == ours
    assert either(1, "theirs") == either(1, idempotency_key="theirs") == theirs
    assert policy.call(functools.partial(either.__wrapped__, idempotency_key="theirs"), 1) == theirs
    assert policy.call(lambda *, idempotency_key: idempotency_key) == "ours"
    assert policy.call(lambda a=1, idempotency_key=None, /: (a, idempotency_key)) == (1, "ours")
    assert policy.call(lambda **kwargs: kwargs) == {}
    assert policy.call(lambda **kwargs: current_key(), idempotency_key="theirs") == "theirs"
    with pytest.raises(TypeError, match="missing"):
        policy.call(lambda a, idempotency_key, /: None)


def test_current_key_outside_a_keyed_call():
    for ask in (current_key, retry_policy(current_key)):
        with pytest.raises(LookupError, match="idempotency_key=random_key"):
            ask()


def test_an_unkeyed_inner_call_sees_the_outer_key():
    assert KEYED.call(lambda: current_key() == retry_policy(max_time=5).call(current_key))


def test_a_task_that_outlives_the_call_loses_the_key():
    async def straggler():
        await asyncio.sleep(0)
        return current_key()

    @KEYED
    async def spawn():
        return [asyncio.create_task(straggler())]

    async def main():
        await (await spawn())[0]

    with pytest.raises(LookupError):
        asyncio.run(main())
