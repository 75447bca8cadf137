"""The one state table of queue and ledger.

A record is stored as `running`, `parked`, `dead` or `done`. Time and ownership refine that:

    absent      there is no record, or it is done and has expired
    mine        running under the sender's own lease
    running     running under another's lease
    abandoned   running, but the lease has run out
    due         parked, and its time has come
    damaged     the row is not a record

Only a lease's owner may renew, park, bury or release, which fences out a sender that was presumed dead. Success needs
no lease: work that is done is done, whoever holds the record by then. Nothing but success leads to `clear` or `record`.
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
    "claim": (("due", "abandoned"), "running"),  # a replay
    "reopen": (("dead", "abandoned"), "running"),  # a ledger's repeat, to find out what happened
    "renew": (("mine",), "running"),
    "park": (("mine",), "parked"),
    "bury": (("mine",), "dead"),
    "release": (("mine",), None),
    "clear": (("mine", "running", *_IDLE), None),
    "record": (("mine", "running", "absent", *_IDLE), "done"),
    "requeue": (_IDLE, "parked"),
    "drop": ((*_IDLE, "done", "damaged"), None),
    "look": ((), None),
}
_TAKES = ("start", "claim", "reopen")
_FIELDS: dict[str, Any] = {"state": str, "due": int | float, "created": int | float, "replays": int, "function": str}

live: set[str] = set()  # the leases of this process, which are good whatever the clock says


class Move(NamedTuple):
    """What an event did to a record."""

    moved: bool
    state: str  # before the event
    record: Record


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


def advance(
    space: Space, event: str, owner: str, after: float, fields: Record, value: str | None, now: float
) -> tuple[Change, Move]:
    """Apply an event. `after` is the time until the record is next due, and `fields` are written into it."""
    state, record = _parse(value, now, owner)
    sources, target = _TABLE[event]
    if state not in sources:
        if value and state == "damaged" and event == "claim":
            return Row(value, math.inf), Move(False, state, record)  # set aside as it is
        # A client that lost the store's reply may send the same event twice.
        return KEEP, Move(state == "mine" and event in _TAKES, state, record)
    if target is None:
        return None, Move(True, state, record)

    record = {"created": now, "replays": 0, "doubt": False, **record, **fields, "state": target, "due": now + after}
    if event in _TAKES:
        # An owner that vanished during an attempt, rather than between two, may have done the work.
        record["doubt"] = bool(record["doubt"] or (state == "abandoned" and record.get("busy")))
        record.update(owner=owner, busy=True, replays=record["replays"] + (event == "claim"))
    due = (math.inf if target == "dead" else record["due"]) if space.indexed else None
    return Row(codec.dumps(record), due, after if target == "done" else None), Move(True, state, record)
