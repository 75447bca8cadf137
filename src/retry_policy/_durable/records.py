"""The one state table of queue and ledger.

A record is stored as `running`, `parked`, `dead` or `done`. Time and ownership refine that:

    absent      there is no record, or it is done and has expired
    mine        running under the sender's own lease
    running     running under another's lease
    abandoned   running, but the lease has run out
    due         parked, and its time has come
    damaged     the row is not a record

Only a lease's owner may renew, park, bury or give back, which fences out a sender that was presumed dead. Success needs
no lease: work that is done is done, whoever holds the record by then. Nothing but success leads to `clear` or `record`.

A record is `busy` from just before an attempt until its outcome is written. If its owner vanishes then, it is in doubt.
"""

import json
import math
from typing import Any, NamedTuple

from .._storage import codec
from .._storage.store import KEEP, Change, Row, Space

Record = dict[str, Any]

_IDLE = ("parked", "due", "abandoned", "dead")
_TABLE: dict[str, tuple[tuple[str, ...], str | None]] = {
    "start": (("absent",), "running"),
    "join": (("absent", *_IDLE), "running"),  # a live call that shares its record with earlier ones
    "claim": (("due", "abandoned"), "running"),  # a replay
    "reopen": (("dead", "abandoned"), "running"),  # a ledger's repeat, to find out what happened
    "redo": (("done",), "running"),  # a checkpoint whose result could not be stored
    "renew": (("mine",), "running"),
    "extend": (("mine",), "running"),  # the keeper's renewal, which never shortens a lease
    "park": (("mine",), "parked"),
    "bury": (("mine",), "dead"),
    "release": (("mine",), None),
    "give_back": (("mine",), None),  # nothing was sent, so a record that was there before goes back to how it was
    "clear": (("mine", "running", *_IDLE), None),
    "record": (("mine", "running", "absent", *_IDLE), "done"),
    "supersede": (("parked", "due", "abandoned"), "dead"),  # an inner call that its outer one no longer wants
    "requeue": (_IDLE, "parked"),
    "drop": ((*_IDLE, "done", "damaged"), None),
    "look": ((), None),
}
_TAKES = ("start", "join", "claim", "reopen", "redo")
_FIELDS: dict[str, Any] = {"state": str, "due": int | float, "created": int | float, "replays": int, "function": str}

live: set[str] = set()  # the leases of this process, which are good whatever the clock says


class Event(NamedTuple):
    """Something that is to happen to a record."""

    name: str
    fields: Record  # to write into it
    owner: str = ""
    after: float = 0.0  # the time until it is next due
    if_due: float | None = None  # it is only for the record as it was when it had this time, which every event changes


LOOK = Event("look", {})


class Move(NamedTuple):
    """What an event did to a record."""

    moved: bool
    state: str  # before the event
    record: Record
    deleted: bool = False


def _parse(value: str | None, now: float, owner: str) -> tuple[str, Record]:
    if value is None:
        return "absent", {}
    try:
        record = json.loads(value)
        if not all(isinstance(record[name], kind) for name, kind in _FIELDS.items()):
            raise TypeError
        state, over = record["state"], record["due"] <= now
        if state == "running":
            holder = record["owner"]
            return "mine" if holder == owner else "abandoned" if over and holder not in live else "running", record
        if state == "done" and over:
            return "absent", {}
        return {"parked": "due" if over else "parked", "dead": "dead", "done": "done"}[state], record
    except (ValueError, TypeError, KeyError, RecursionError):
        return "damaged", {}


def in_doubt(state: str, record: Record) -> bool:
    return bool(record.get("doubt") or (state == "abandoned" and record.get("busy")))


def inner_records(record: Record) -> dict[str, str]:
    """The calls that its earlier runs left in the queue: each one's function, by its id."""
    return dict(inside) if isinstance(inside := record.get("inside"), dict) else {}


def advance(space: Space, event: Event, value: str | None, now: float) -> tuple[Change, Move]:
    state, old = _parse(value, now, event.owner)
    sources, target = _TABLE[event.name]
    if state not in sources or event.if_due not in (None, old.get("due")):
        if value and state == "damaged" and event.name == "claim":
            return Row(value, math.inf), Move(False, state, old)  # set aside as it is
        # A client that lost the store's reply may send the same event twice.
        return KEEP, Move(state == "mine" and event.name in _TAKES, state, old)

    record = {"created": now, "replays": 0, "doubt": False, **old, **event.fields}
    record["state"], record["due"] = target, now + event.after
    if event.name in _TAKES:
        record["owner"], record["doubt"] = event.owner, in_doubt(state, old)
        if old and state != "done":
            idle_state = "dead" if state == "dead" or not space.indexed else "parked"
            record["was"] = {"state": idle_state, "due": old["due"], "replays": old["replays"], "busy": False}
        record.pop("result", None)
        if event.name == "claim" and record["busy"]:
            record["replays"] += 1
    elif event.name == "give_back":
        record |= record.pop("was", {})
    elif event.name == "supersede":
        record["doubt"] = in_doubt(state, old)
    elif event.name == "extend":
        record["due"] = max(record["due"], old["due"])

    if record["state"] is None:
        return None, Move(True, state, old, deleted=True)
    due = (math.inf if record["state"] == "dead" else record["due"]) if space.indexed else None
    return Row(codec.dumps(record), due, event.after if target == "done" else None), Move(True, state, record)
