"""The ledger, which runs each key once."""

from concurrent.futures import Future
from datetime import timedelta
from typing import Any

from .. import _validate
from .._errors import LedgerError
from .._events import Applied, Call, Reason
from .._runtime.ambient import ambient
from .._runtime.clock import Clock
from .._runtime.logs import logger, printable
from .._runtime.waiting import BLOCKING, Mode
from .._storage import codec
from .._storage.store import Store
from .leases import Lease, RecordSet
from .records import Event, Move, Record, in_doubt

_RETURN_DATA = "return plain data such as response.json()"
_CLASH = "give a new call a key of its own, or call ledger.forget(error.key) to run this one all the same"
UNKNOWN = (
    "an earlier run with this key may have been applied, so it is not run again: "
    "give the policy verify=, or check by hand and call ledger.forget(error.key)"
)


class Ledger:
    """Run each key once, across threads, processes and restarts. For APIs that take no idempotency key.

    With `idempotent=True` it is a checkpoint: a finished key returns its result, and an unknown outcome runs again.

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
        step = self._records.step(Event("drop", {}))
        move = self._records.send(BLOCKING, _row_key(_validate.text("key", key)), step, ambient.clock).result()
        if move.state == "running":
            raise LedgerError("this key is running now")
        return move.moved

    def _lease(self, call: Call, clock: Clock) -> Lease:
        return Lease(self._records, _row_key(str(call.key)), clock)

    async def _enter(
        self, lease: Lease, call: Call, plan: Any, mode: Mode, deadline: float, vouched: bool
    ) -> Record | None:
        """Take the key's entry, waiting while a twin has it. Returns the entry instead if the work is done."""
        arguments = {name: value for name, value in call.arguments.items() if name != "idempotency_key"}
        identity = {"function": call.name, "fingerprint": codec.digest(codec.canonical(arguments, []))}
        # With nothing more to wait for, the attempt follows at once, and needs no write of its own.
        fields = identity | {"busy": not plan.guards and plan.pending is None}
        may_resolve_doubt = vouched or plan.verify is not None or plan.idempotent
        event = "start"
        while not (move := await lease.hold(mode, event, fields)).moved:
            record, event = move.record, "start"
            if move.state == "damaged":
                raise refusal(f"this key's entry is damaged, and {UNKNOWN}", call, "unsafe")
            if record and record["function"] != call.name:
                raise refusal(f"this key has been used for another function, {record['function']}; {_CLASH}", call)
            if record and record.get("fingerprint") != identity["fingerprint"]:
                raise refusal(f"this key has been used with other arguments; {_CLASH}", call)
            if move.state == "done" and (not plan.idempotent or _has_a_result(record, call)):
                return record
            if move.state == "done":  # a checkpoint with no result to give
                event = "redo"
            elif move.state == "running":
                if not await lease.wait_for_twin(mode, deadline):
                    raise refusal("another call with this key is still running, and max_time is up", call, "max_time")
            elif in_doubt(move.state, record) and not may_resolve_doubt:
                raise refusal(UNKNOWN, call, "unsafe")
            elif record:
                event = "reopen"
        return None

    def _record(self, mode: Mode, lease: Lease, value: Any) -> Future[Move]:
        identity = {name: lease.record[name] for name in ("function", "fingerprint")}
        try:
            outcome = {"result": codec.Encoder().encode(value)}
            codec.dumps(outcome)
        except Exception as error:
            outcome = {"unstored": type(value).__name__}
            why = error if type(error) in (TypeError, ValueError) else type(error).__name__
            name = printable(identity["function"])
            logger.error("%s succeeded, but %r can't keep its result (%s): %s", name, self, why, _RETURN_DATA)
        return lease.end(mode, "record", self._ttl, **identity, **outcome)

    def __repr__(self) -> str:
        return f"Ledger({self._records.store!r}, name={self._records.name!r})"


def refusal(message: str, call: Call, reason: Reason = "final") -> LedgerError:
    error = LedgerError(message)
    error.key, error._reason = call.key, reason
    return error


def recorded_result(record: Record, call: Call) -> Applied:
    if "result" not in record:
        result = f"its result, a {record.get('unstored')}, could not be stored"
        raise refusal(f"this key has run already, but {result}: {_RETURN_DATA}", call)
    try:
        return Applied(codec.decode(record["result"]))
    except Exception as error:
        why = f": {error}" if isinstance(error, codec.Changed) else ""
        raise refusal(f"this key has run already, but its stored result can't be read{why}", call) from error


def _has_a_result(record: Record, call: Call) -> bool:
    try:
        recorded_result(record, call)
    except LedgerError as error:
        logger.warning("%s runs again: %s", printable(call.name), error)
        return False
    return True


def _row_key(key: str) -> str:
    return codec.digest(key)  # any text of any length becomes a key that every store takes
