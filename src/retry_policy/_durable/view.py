"""What people see of a pending queue."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .. import _validate
from .._runtime.logs import logger, printable
from .._storage import codec
from .records import Move, Record, in_doubt


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A record in a pending queue.

    Attributes:
        id: For `requeue` and `drop`. Ids sort oldest first.
        state: `"running"`, `"parked"` or `"dead"`.
        function: The function, as `module:name`.
        key: The idempotency key.
        created_at: Epoch seconds.
        not_before: Epoch seconds before which no replay takes it. `None` if it is dead.
        replays: How many replays have sent it.
        reason: Why it was parked or set aside.
        detail: The last status or error type, or what is wrong with the record.
        in_doubt: Whether an earlier attempt may have been applied.
    """

    id: str
    state: Literal["running", "parked", "dead"]
    function: str
    key: str | None = field(repr=False)
    created_at: float
    not_before: float | None
    replays: int
    reason: str | None
    detail: str | None
    in_doubt: bool
    _stored: Any = field(repr=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """The stored arguments by name. Their classes' modules must be imported."""
        return dict(codec.decode(self._stored or {}))


def view(key: str, move: Move) -> PendingCall:
    record = move.record or {"state": "dead", "reason": "damaged", "detail": "the row is not a record"}
    state: Any = "parked" if move.state == "abandoned" else record["state"]
    return PendingCall(
        id=key,
        state=state,
        function=record.get("function", ""),
        key=record.get("key"),
        created_at=record.get("created", 0.0),
        not_before=None if state == "dead" else record["due"],
        replays=record.get("replays", 0),
        reason="abandoned" if move.state == "abandoned" else record.get("reason"),
        detail=record.get("detail"),
        in_doubt=in_doubt(move.state, record),
        _stored=record.get("arguments"),
    )


def log_death(id: str, record: Record) -> None:
    what = f"{id} of {record['function']}" if "function" in record else id
    why = ": ".join(str(part) for part in (record["reason"], record["detail"]) if part)
    doubt = "; it may have been applied" if record.get("doubt") else ""
    logger.error("the pending call %s is set aside as dead (%s)%s", printable(what), printable(why), doubt)


class Selection:
    """Which records are meant. Each part that is given must fit."""

    def __init__(self, reason: object, function: object, in_doubt: object) -> None:
        self._reason = None if reason is None else _validate.text("reason", reason).strip().lower()
        self._function = None if function is None else _validate.text("function", function).strip().replace(":", ".")
        self._in_doubt = None if in_doubt is None else _validate.flag("in_doubt", in_doubt)
        self.is_everything = reason is None and function is None and in_doubt is None

    def __call__(self, call: PendingCall) -> bool:
        dotted = "." + call.function.replace(":", ".")
        fits_function = self._function is None or dotted.endswith("." + self._function)
        return fits_function and self._reason in (None, call.reason) and self._in_doubt in (None, call.in_doubt)


@dataclass(slots=True)
class Replayed:
    """What one replay did.

    Attributes:
        sent: Calls that succeeded, and are gone from the queue.
        parked: Calls that failed again, and stay for later.
        dead: Calls that were set aside for a person.
        skipped: Calls that this process can't send, as it lacks their function or an omitted argument.
    """

    sent: int = 0
    parked: int = 0
    dead: int = 0
    skipped: int = 0
