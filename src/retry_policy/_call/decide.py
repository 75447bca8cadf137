"""The decision after a failed attempt: retry, verify or stop. It is pure: facts go in, and nothing is changed.

    The failed attempt                      idempotent=None            False    True
    was not applied                         retry                      retry    retry
    failed, the server says                 retry                      stop     retry
    lost its reply                          retry, if no unkeyed write stop     retry
    made an unsafe inner call, which
        succeeded                           stop                       stop     retry
        may have been applied, or may be    stop                       stop     stop

`verify` is asked before any of these is acted on, unless nothing can have been applied. Limits come last.
"""

import enum
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._classify.verdict import NOT_APPLIED, Effect
from .._events import Reason
from .._scope import APPLIED, CLEAR, Standing

Action = Literal["retry", "verify", "verify_at_once", "stop"]
# Why a write whose reply was lost can't be sent again.
KeyProblem = Literal["no_key", "new_key_each_time"]


class Answer(enum.Enum):
    """What `verify` has said of the failed attempt. An `Applied` ends the call, so it needs no decision."""

    NOT_ASKED = enum.auto()
    NO = enum.auto()
    TOO_SOON = enum.auto()  # a no, given without a wait, when the write may still have been on its way
    UNKNOWN = enum.auto()


@dataclass(slots=True, eq=False, repr=False)
class Facts:
    """All that the decision depends on. The defaults describe a harmless failure with no limit in sight."""

    retryable: bool = True  # by the policy's rules
    effect: Effect = NOT_APPLIED
    idempotent: bool | None = None
    key_problem: KeyProblem | None = None
    inner: Standing = CLEAR  # the worst among the inner calls
    verify: Answer | None = None  # None if the policy has no `verify`
    conflict: bool = False  # a transaction's, which the rules may not retry
    overruled: bool = False  # a rule matched, but it is a 400 or 401
    quota_spent: bool = False
    park_for: Reason | None = None  # a pending call's failure that only a replay can get past
    inner_exhausted: bool = False  # and the policy does not retry that
    tries_left: bool = True
    hint: float = 0.0
    max_retry_after: float = math.inf
    wait: float = 0.0  # still to be waited
    time_left: float = math.inf
    spent_argument: bool = False
    veto: Reason | None = None  # a guard's


class Decision(NamedTuple):
    """`reason` says what rules out another attempt, and `why` says so to a person, with the fix."""

    action: Action
    reason: Reason | None = None
    why: str = ""


def _unsafe(why: str) -> Decision:
    return Decision("stop", "unsafe", why)


_MAY_DOUBLE = "the work may have been applied, and repeating it could double it"
_FIXES = (
    "send an idempotency key (idempotency_key= with current_key()), check with verify=, "
    "or set idempotent=True if a repeat is harmless"
)
_INNER_FIXES = "give that call idempotency_key=key_from_args(...), or idempotent=True if a repeat is harmless"

RETRY = Decision("retry")
NOT_IDEMPOTENT = _unsafe(f"{_MAY_DOUBLE}; {_FIXES}")
NEW_KEY_EACH_TIME = _unsafe(
    f"{_MAY_DOUBLE}, as its random key was not passed in, and would be a new one; pass the key as an argument, {_FIXES}"
)
INNER_APPLIED = _unsafe(f"an inner call that is not safe to repeat has been applied; {_INNER_FIXES}")
INNER_UNSETTLED = _unsafe(
    f"an inner call that is not safe to repeat may have been applied, or may yet be; {_INNER_FIXES}"
)
UNMATCHED_WRITE = _unsafe(
    "this write matches none of the last attempt's, one of which may have been applied, so it was not sent; "
    "make timestamps and ids outside the retried function, or use idempotency_key=key_from_args(...) with an id"
)
UNHANDLED_CONFLICT = Decision(
    "stop",
    "final",
    "this is a transaction conflict; if the function owns the whole transaction, "
    "set retry_on=[TRANSIENT, TRANSACTION_CONFLICT] to run it again",
)
OVERRULED = Decision(
    "stop", "final", "a rule matched, but a 400 or 401 is retried only by its number, as in retry_on=[TRANSIENT, 401]"
)

_WHY: dict[Reason, str] = {
    "final": "this failure is not one to retry",
    "unverified": "verify could not tell whether the work was applied",
    "spent_argument": (
        "the call uses a stream or iterator that can't be rewound, or a file that has been written to; "
        "pass bytes, a list or a seekable file as an argument of its own, open it inside the function, or set "
        "rewind=False if the function looks after it (a download must then seek and truncate, or resume, by itself)"
    ),
    "exhausted": "an inner policy has used its tries, and retry_exhausted is False",
    "quota_spent": "the credit or the day's quota is spent, and a short wait will not bring it back",
    "max_tries": "max_tries reached",
    "max_time": "max_time would be exceeded",
    "max_retry_after": "the wait asked for is longer than max_retry_after",
    "budget": "the retry budget is spent",
    "circuit_open": "the circuit breaker is open",
    "lease_lost": "the call's record could not be kept up, or another process took it over",
    "inner_parked": "an inner call is parked, so this one waits in the queue too",
    "unauthorized": "the replay got a 401, so its token may have expired",
    "hook_failed": "before_retry or the backoff function raised an error",
    "mid_stream": "a generator is not retried after its first item, as items would repeat; retry each page instead",
}


def stop_for(reason: Reason) -> Decision:
    return Decision("stop", reason, _WHY[reason])


def decide(facts: Facts) -> Decision:
    if not facts.retryable:
        if facts.overruled:
            return OVERRULED
        return UNHANDLED_CONFLICT if facts.conflict else stop_for("final")
    danger, limit = danger_in(facts), _limit_met(facts)
    if facts.verify is not None:
        if facts.verify is Answer.NOT_ASKED and (danger or facts.effect is not NOT_APPLIED):
            can_wait = limit is None or facts.wait <= min(facts.time_left, facts.max_retry_after)
            return Decision("verify" if can_wait else "verify_at_once", limit)
        if facts.verify is Answer.UNKNOWN:
            return danger or stop_for("unverified")
    if danger is not None:
        return danger
    return RETRY if limit is None else stop_for(limit)


def danger_in(facts: Facts) -> Decision | None:
    """The stop, if a repeat could apply something twice. This is the table at the top."""
    if facts.inner > APPLIED:
        return INNER_UNSETTLED
    if facts.idempotent:
        return None
    if facts.inner is APPLIED:
        return INNER_APPLIED
    if facts.effect is NOT_APPLIED or facts.verify is Answer.NO:
        return None
    if facts.idempotent is False or facts.key_problem == "no_key":
        return NOT_IDEMPOTENT
    return NEW_KEY_EACH_TIME if facts.key_problem else None


def _limit_met(facts: Facts) -> Reason | None:
    if facts.park_for:
        return facts.park_for
    if facts.quota_spent:
        return "quota_spent"
    if facts.inner_exhausted:
        return "exhausted"
    if not facts.tries_left:
        return "max_tries"
    if facts.hint > facts.max_retry_after:
        return "max_retry_after"
    if facts.wait > facts.time_left:
        return "max_time"
    if facts.spent_argument:
        return "spent_argument"
    return facts.veto
