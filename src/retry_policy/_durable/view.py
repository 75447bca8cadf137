"""What people see of a pending queue."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .._storage import codec
from .records import Move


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
        in_doubt=bool(record.get("doubt") or (move.state == "abandoned" and record.get("busy"))),
        _stored=record.get("arguments"),
    )


@dataclass(slots=True)
class Replayed:
    """What one replay did.

    Attributes:
        sent: Calls that succeeded, and are gone from the queue.
        parked: Calls that failed again, and stay for later.
        dead: Calls that were set aside for a person.
        skipped: Calls that this process can't send, for want of a module or an omitted argument.
    """

    sent: int = 0
    parked: int = 0
    dead: int = 0
    skipped: int = 0
