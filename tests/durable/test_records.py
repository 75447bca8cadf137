"""The state table of queue and ledger, as a unit."""

import json
import math

import pytest

from retry_policy._durable import records
from retry_policy._durable.records import LOOK, Event, advance, in_doubt, inner_records
from retry_policy._storage.store import KEEP, Row, Space

QUEUE, LEDGER = Space("queue", durable=True, indexed=True), Space("ledger", durable=True)
NOW, PAST, FUTURE = 100, 90, 110


def stored(state, due, **fields):
    usual = {"created": 1, "replays": 2, "function": "shop:pay", "owner": "other", "busy": False, "doubt": False}
    return json.dumps({**usual, "state": state, "due": due, **fields})


ROWS = {
    "absent": None,
    "mine": stored("running", FUTURE, owner="me"),
    "running": stored("running", FUTURE),
    "abandoned": stored("running", PAST),
    "parked": stored("parked", FUTURE),
    "due": stored("parked", PAST),
    "dead": stored("dead", PAST),
    "done": stored("done", FUTURE),
    "damaged": "{",
}

# What is stored afterwards. "." is the row as it was, and "aside" is the same text, which is never due again.
TABLE = """
           absent   mine     running  abandoned  parked   due      dead     done     damaged
start      running  .        .        .          .        .        .        .        .
join       running  .        .        running    running  running  running  .        .
claim      .        .        .        running    .        running  .        .        aside
reopen     .        .        .        running    .        .        running  .        .
redo       .        .        .        .          .        .        .        running  .
renew      .        running  .        .          .        .        .        .        .
extend     .        running  .        .          .        .        .        .        .
park       .        parked   .        .          .        .        .        .        .
bury       .        dead     .        .          .        .        .        .        .
release    .        gone     .        .          .        .        .        .        .
give_back  .        gone     .        .          .        .        .        .        .
clear      .        gone     gone     gone       gone     gone     gone     .        .
record     done     done     done     done       done     done     done     .        .
supersede  .        .        .        dead       dead     dead     .        .        .
requeue    .        .        .        parked     parked   parked   parked   .        .
drop       .        .        .        gone       gone     gone     gone     gone     gone
look       .        .        .        .          .        .        .        .        .
"""
STATES, *LINES = (line.split() for line in TABLE.strip().split("\n"))
TAKES = ["start", "join", "claim", "reopen", "redo"]


def send(name, value, space=QUEUE, after=30, if_due=None, **fields):
    return advance(space, Event(name, {"function": "shop:pay", **fields}, "me", after, if_due), value, NOW)


def written(*args, **kwargs):
    return json.loads(send(*args, **kwargs)[0].value)


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[0])
def test_the_table(line):
    name, *cells = line
    for state, cell in zip(STATES, cells, strict=True):
        change, move = send(name, ROWS[state])
        assert (move.state, move.deleted) == (state, cell == "gone")
        is_sent_twice = state == "mine" and name in TAKES
        assert move.moved is (cell not in (".", "aside") or is_sent_twice), state
        if cell in (".", "aside", "gone"):
            assert change == {".": KEEP, "aside": Row("{", math.inf), "gone": None}[cell], state
        else:
            assert json.loads(change.value) == move.record
            assert move.record["state"] == cell, state


@pytest.mark.parametrize(
    ("value", "state"),
    [
        (stored("parked", NOW), "due"),
        (stored("done", NOW), "absent"),
        (stored("running", PAST, owner="me"), "mine"),
        (stored("running", PAST, owner="in this process"), "running"),
        (stored("lost", PAST), "damaged"),
        (stored("parked", "soon"), "damaged"),
        (stored("parked", PAST, replays=None), "damaged"),
        ("[]", "damaged"),
        pytest.param("[" * 100_000, "damaged", id="too deep"),
    ],
)
def test_what_time_and_ownership_make_of_a_row(value, state, monkeypatch):
    monkeypatch.setattr(records, "live", {"in this process"})
    assert send("look", value)[1].state == state


def test_a_look_owns_nothing_and_changes_nothing():
    change, move = advance(QUEUE, LOOK, ROWS["mine"], NOW)
    assert (change, move.state, move.record) == (KEEP, "running", json.loads(ROWS["mine"]))


def test_a_new_record():
    fields = {"function": "shop:pay", "owner": "me", "state": "running"}
    assert written("start", None) == {**fields, "created": NOW, "due": NOW + 30, "replays": 0, "doubt": False}
    assert written("record", None)["doubt"] is False


def test_an_event_is_due_at_once_unless_it_says_otherwise():
    assert advance(QUEUE, Event("requeue", {}), ROWS["dead"], NOW)[0].due == NOW


@pytest.mark.parametrize(
    ("name", "space", "due", "ttl"),
    [
        ("park", QUEUE, NOW + 30, None),
        ("bury", QUEUE, math.inf, None),
        ("bury", LEDGER, None, None),
        ("record", LEDGER, None, 30),
    ],
)
def test_the_dead_are_never_due_and_only_what_is_done_expires(name, space, due, ttl):
    assert send(name, ROWS["mine"], space)[0][1:] == (due, ttl)


def test_a_claim_is_only_for_the_record_that_the_replay_saw():
    assert send("claim", ROWS["due"], if_due=PAST)[1].moved
    assert send("claim", ROWS["due"], if_due=PAST - 1)[0] is KEEP


@pytest.mark.parametrize("name", ["join", "claim", "reopen", "supersede"])
@pytest.mark.parametrize(("fields", "doubt"), [({}, False), ({"busy": True}, True), ({"doubt": True}, True)])
def test_an_owner_that_vanished_in_an_attempt_leaves_a_doubt(name, fields, doubt):
    assert written(name, stored("running", PAST, **fields), busy=False)["doubt"] is doubt


def test_an_owner_that_is_still_there_does_not():
    assert not in_doubt("running", {"busy": True})


@pytest.mark.parametrize(("name", "busy", "replays"), [("claim", True, 3), ("claim", False, 2), ("join", True, 2)])
def test_only_a_claim_that_goes_on_to_send_counts_as_a_replay(name, busy, replays):
    assert written(name, ROWS["due"], busy=busy)["replays"] == replays


@pytest.mark.parametrize(
    ("name", "state", "space", "back"),
    [
        ("claim", "due", QUEUE, "parked"),
        ("claim", "abandoned", QUEUE, "parked"),
        ("join", "dead", QUEUE, "dead"),
        ("reopen", "abandoned", LEDGER, "dead"),
    ],
)
def test_a_record_that_is_given_back_is_as_it_was(name, state, space, back):
    taken = send(name, ROWS[state], space, busy=True)[0].value
    assert written("give_back", taken, space) == json.loads(ROWS[state]) | {"state": back, "owner": "me"}


def test_a_checkpoint_that_is_redone_forgets_that_it_was_done():
    taken = send("redo", stored("done", FUTURE, result="old"), LEDGER)[0].value
    assert "result" not in json.loads(taken)
    assert send("give_back", taken, LEDGER)[0] is None


@pytest.mark.parametrize(("name", "after", "due"), [("extend", 1, FUTURE), ("extend", 30, 130), ("renew", 1, 101)])
def test_the_keeper_never_shortens_a_lease(name, after, due):
    assert written(name, ROWS["mine"], after=after)["due"] == due


def test_inner_records_are_a_copy_and_none_if_damaged():
    record = {"inside": {"id": "shop:pay"}}
    assert inner_records(record) == record["inside"] and inner_records(record) is not record["inside"]
    assert inner_records({}) == inner_records({"inside": "junk"}) == {}
