"""pymongo, against a real MongoDB."""

import contextlib
import uuid

import pymongo
import pytest

from retry_policy import TRANSACTION_CONFLICT, TRANSIENT
from tests.support.lossy_proxy import LossyProxy
from tests.support.outcomes import outcome

OPTED_IN = {"retry_on": [TRANSIENT, TRANSACTION_CONFLICT]}
ADD = {"_id": 1}, {"$inc": {"n": 1}}


@pytest.fixture
def connect():
    """Opens this test's collection, with the client's own retries off."""
    name, once = uuid.uuid4().hex, {"directConnection": True, "retryWrites": False, "retryReads": False}
    with contextlib.ExitStack() as stack:
        yield lambda port, **options: stack.enter_context(pymongo.MongoClient("127.0.0.1", port, **once | options)).db[
            name
        ]


@pytest.fixture
def items(connect, mongodb):
    (items := connect(mongodb)).insert_one({"_id": 1, "n": 0})
    return items


def fail_once(items, command, **how):
    data = {"failCommands": [command], **how}
    items.database.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)


def test_refused(connect, closed_port):
    assert outcome(connect(closed_port, serverSelectionTimeoutMS=50).update_one, *ADD) == "retried"


def test_a_bad_password_and_a_duplicate(connect, mongodb, items):
    assert outcome(connect(mongodb, username="app", password="wrong").find_one) == "final"
    assert outcome(items.insert_one, {"_id": 1}) == "final"


@pytest.mark.parametrize("hang", [False, True])
def test_a_write_whose_reply_is_lost_is_not_doubled(hang, connect, mongodb, items):
    with LossyProxy(mongodb, b"$inc", hang) as proxy:
        assert outcome(connect(proxy.port, socketTimeoutMS=1000).update_one, *ADD) == "unsafe"
    assert items.find_one()["n"] == 1


@pytest.mark.parametrize(
    ("command", "call", "expected"),
    [
        ("find", lambda items: items.find_one(), "retried"),
        ("find", lambda items: list(items.find()), "retried"),
        ("aggregate", lambda items: items.count_documents({}), "retried"),
        ("aggregate", lambda items: items.aggregate([{"$match": {}}]), "retried"),
        ("aggregate", lambda items: items.aggregate([{"$merge": "other"}]), "unsafe"),
        ("findAndModify", lambda items: items.find_one_and_update(*ADD), "unsafe"),
        ("insert", lambda items: items.insert_many([{}, {}]), "unsafe"),
    ],
)
def test_killed_in_the_middle(command, call, expected, items):
    fail_once(items, command, closeConnection=True)
    assert outcome(call, items) == expected


@pytest.mark.parametrize(("code", "expected"), [(10107, "retried"), (91, "unsafe"), (11602, "unsafe"), (2, "final")])
def test_codes(code, expected, items):
    fail_once(items, "update", errorCode=code)
    assert outcome(items.update_one, *ADD) == expected


def in_a_transaction(items):
    with items.database.client.start_session() as session, session.start_transaction():
        items.update_one(*ADD, session=session)


def test_a_write_conflict(items):
    with items.database.client.start_session() as other, other.start_transaction():
        items.update_one(*ADD, session=other)
        assert outcome(in_a_transaction, items) == "final"
        assert outcome(in_a_transaction, items, idempotent=False, **OPTED_IN) == "retried"


def test_a_transaction_that_loses_its_connection_is_rolled_back(items):
    fail_once(items, "update", closeConnection=True)
    assert (outcome(in_a_transaction, items, idempotent=False, **OPTED_IN), items.find_one()["n"]) == ("retried", 1)


def test_a_commit_of_unknown_result_does_not_repeat_the_transaction(items):
    fail_once(items, "commitTransaction", writeConcernError={"code": 64, "errmsg": "timed out"})
    assert (outcome(in_a_transaction, items, **OPTED_IN), items.find_one()["n"]) == ("unsafe", 1)


def test_a_clients_bulk_write_loses_its_reply(connect, mongodb, items):
    with LossyProxy(mongodb, b"$inc") as proxy:
        client = connect(proxy.port).database.client
        assert outcome(client.bulk_write, [pymongo.UpdateOne(*ADD, namespace=items.full_name)]) == "unsafe"
    assert items.find_one()["n"] == 1
