"""What was stored in format 1 must open in every later release. Never regenerate these files: add new ones."""

import contextlib
import dataclasses
import datetime as dt
import enum
import io
import json
import sqlite3
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx
import pytest
import redis

from retry_policy import Ledger, LedgerError, PendingQueue, current_key, key_from_args, random_key, retry_policy
from retry_policy.integrations.httpx import RetryTransport
from retry_policy.stores import RedisStore, SQLiteStore
from retry_policy.testing import FakeClock

HERE = Path(__file__).parent


class Speed(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Order:
    price: Decimal
    speed: Speed


VALUE = {
    "order": Order(Decimal("1.50"), Speed.FAST),
    "when": [
        dt.datetime(2027, 1, 2, 3, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.date(2027, 1, 2),
        dt.time(3),
        dt.timedelta(4),
    ],
    1: (b"x", bytearray(b"y"), {2}, frozenset({3}), uuid.UUID(int=4), Path("a/b"), float("inf"), None),
}
outcomes = []


def send(value, token):
    outcomes.append((value, token, current_key()))


def pay(order):
    raise AssertionError("the ledger should have answered")


class Then(FakeClock):
    def time(self):
        return 1_800_000_000.0


@pytest.fixture(params=["sqlite", "redis"])
def old_store(request, tmp_path):
    if request.param == "sqlite":
        with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
            db.executescript((HERE / "format1.sql").read_text())
        return SQLiteStore(tmp_path / "old.db")
    with redis.Redis.from_url(url := request.getfixturevalue("redis_url")) as client:
        for command in json.loads((HERE / "format1.json").read_text()):
            client.execute_command(*command)
    return RedisStore(url, prefix="format1")


def test_format_1_opens_whole(old_store):
    outcomes.clear()
    with old_store, Then():
        queue = PendingQueue(old_store, omit="token")
        retry_policy(pending=queue)(send)
        assert [(call.state, call.reason, call.in_doubt) for call in queue] == [
            ("parked", "max_tries", True),
            ("dead", "final", True),
        ]
        assert (len(queue), queue.replay({"token": "t"}).sent, outcomes) == (1, 1, [(VALUE, "t", "key-1")])

        once = retry_policy(ledger=Ledger(old_store), idempotency_key=key_from_args("order"))(pay)
        assert once("paid") == VALUE
        with pytest.raises(LedgerError, match="may have been applied"):
            once("unknown")


DERIVED = retry_policy(idempotency_key=random_key)


@DERIVED
def charge(order, client=None):
    return current_key()


@DERIVED
def charge_twice(order):
    return [current_key(), charge(order), charge(order)]


def checkout(order):
    """Every way in which a key is derived. A call that was parked halfway must get these again."""
    keys = [*charge_twice(order), charge(order), charge(order, object()), charge(order, client=object())]
    keys.append(DERIVED.call(lambda: current_key()))
    for attempt in DERIVED:
        with attempt:
            keys.append(current_key())
    server = httpx.MockTransport(lambda request: keys.append(request.headers["Idempotency-Key"]) or httpx.Response(200))
    with httpx.Client(transport=RetryTransport(None, server), base_url="http://127.0.0.1") as client:
        for body in ({"json": {"order": order}}, {"json": {"order": order}}, {"files": {"f": io.BytesIO(b"x")}}):
            client.post("/charges?v=1", **body)
    outcomes.append(keys)
    if len(outcomes) == 1:
        raise ConnectionRefusedError


def test_a_call_parked_in_format_1_replays_with_the_same_derived_keys(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((HERE / "format1_derived.sql").read_text())
    outcomes[:] = [json.loads((HERE / "format1_derived.json").read_text())]
    with SQLiteStore(tmp_path / "old.db") as store, Then():
        queue = PendingQueue(store)
        retry_policy(pending=queue, idempotency_key=random_key)(checkout)
        assert (queue.replay().sent, outcomes[1]) == (1, outcomes[0])
