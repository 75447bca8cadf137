"""The ledger, which runs each key once."""

import functools
from datetime import timedelta
from typing import Any

from .. import _validate
from .._errors import LedgerError
from .._events import Applied, Call
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import logger
from .._runtime.waiting import Mode
from .._storage import codec
from .._storage.store import Store
from .leases import Lease, RecordSet
from .records import Record

_FIRST_POLL, _SLOWEST_POLL = 0.002, 0.25
UNKNOWN = (
    "an earlier run with this key may have been applied, so it is not run again: "
    "give the policy verify=, or check by hand and call ledger.forget(error.key)"
)


class Ledger:
    """Run each key once, across threads, processes and restarts. For APIs that take no idempotency key.

    Args:
        store: Where the entries are kept.
        name: Keeps several ledgers in one store apart.
        ttl: How long a finished entry is remembered. One whose outcome is unknown stays until it is resolved.
        lease: How long after its process dies a run counts as abandoned.
    """

    def __init__(
        self,
        store: Store,
        *,
        name: str = "default",
        ttl: float | timedelta = 7 * 86400,
        lease: float | timedelta = 30,
    ) -> None:
        self._records = RecordSet(store, "ledger", name, lease)
        self._ttl = _validate.seconds("ttl", ttl, low=0.001, high=100 * _validate.YEAR)

    def forget(self, key: str) -> bool:
        """Let a key run again. Returns whether there was an entry. Refuses one that is running."""
        move = self._records.send(_row_key(_validate.text("key", key)), "drop", ambient.clock)
        if move.state == "running":
            raise LedgerError("this key is running now")
        return move.moved

    def _lease(self, call: Call, clock: Clock) -> tuple[Lease, Record]:
        arguments = {name: value for name, value in call.arguments.items() if name != "idempotency_key"}
        identity = {"function": call.name, "fingerprint": codec.digest(codec.canonical(arguments, []))}
        return Lease(self._records, _row_key(str(call.key)), clock), identity

    async def _enter(
        self, lease: Lease, identity: Record, mode: Mode, deadline: float, verifies: bool
    ) -> Record | None:
        """Take the key's entry, waiting while a twin has it. Returns the entry instead if the work is done."""
        event, poll = "start", _FIRST_POLL
        while move := await mode.offload(self._records.store._submit, functools.partial(lease.take, event, **identity)):
            record, event = move.record, "start"
            if move.moved:
                break
            if move.state == "damaged":
                raise LedgerError(f"this key's entry is damaged, and {UNKNOWN}")
            if record and any(record.get(name) != value for name, value in identity.items()):
                raise LedgerError("this key has been used for another function, or with other arguments")
            if move.state == "done":
                return record
            if move.state == "running":
                if lease.clock.monotonic() + poll > deadline:
                    raise LedgerError("another call with this key is still running, and max_time is up")
                await mode.sleep(lease.clock, poll)
                poll = min(2 * poll, _SLOWEST_POLL)
            elif record and not verifies and (record.get("doubt") or record.get("busy")):
                raise LedgerError(UNKNOWN)
            elif record:
                event = "reopen"
        return None

    def _record(self, lease: Lease, value: Any) -> None:
        try:
            outcome = {"result": codec.Encoder().encode(value)}
            codec.dumps(outcome)
        except Exception:
            outcome = {"unstored": type(value).__name__}
            logger.warning("%r can't store a %s, so a repeat will raise LedgerError", self, type(value).__name__)
        identity = {name: lease.record[name] for name in ("function", "fingerprint")}
        lease.end("record", self._ttl, **identity, **outcome)

    def __repr__(self) -> str:
        return f"Ledger({self._records.store!r}, name={self._records.name!r})"


def recorded_result(record: Record) -> Applied:
    if "result" not in record:
        raise LedgerError(
            f"this key has run already, but its result, a {record.get('unstored')}, could not be stored: "
            "return plain data such as response.json()"
        )
    try:
        return Applied(codec.decode(record["result"]))
    except Exception as error:
        raise LedgerError("this key has run already, but its stored result can't be read") from error


def _row_key(key: str) -> str:
    return codec.digest(key)  # any text of any length becomes a key that every store takes
