"""One call's dealings with its policy's ledger and pending queue."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from .._classify.verdict import Verdict
from .._errors import CallParked, CircuitOpenError, LedgerError, LimitError, RetryPolicyError, StoreError
from .._events import Applied, Call, Failure, Reason
from .._runtime import interrupts
from .._runtime.waiting import Mode
from .._scope import CLEAR, Scope, Standing
from .leases import Lease
from .ledger import UNKNOWN, Ledger, recorded_result, refusal
from .queue_entry import QueueEntry
from .records import Record
from .replay import Taken

_NOT_ITS_OWN_FAILURE = (CallParked, CircuitOpenError, LimitError, StoreError)  # but that of a call inside it


class Recorder:
    """Holds a call's entry in the ledger and its record in the queue, and keeps them up to date."""

    def __init__(self, call: Call, scope: Scope, replayed: Lease | None) -> None:
        self.call = call
        self.plan = plan = scope.plan
        self.ledger: Ledger | None = plan.ledger
        self.in_ledger: Lease | None = None
        self.in_queue = None if plan.pending is None else QueueEntry(plan.pending, scope, replayed)
        self.replaying = replayed is not None
        self.doubt = False  # an attempt may have been applied
        self.twins_doubt = False  # one by an earlier call with the same record. It does not hold up a live call
        self.earlier_doubt = False
        self.inner = CLEAR  # what a replay must assume of the inner calls, if this process dies
        self.keyed = False  # an inner call may have been applied, and only its key keeps a replay from doubling it
        self.opened = self.sent = self.closed = False
        self.lost = False  # a lease
        self.may_be_sent_later = False  # by a replay, now that the call has ended

    async def open(self, mode: Mode, scopes: Sequence[Scope], key_repeats: bool, deadline: float) -> Applied | None:
        """Write the call down. Returns its result instead if the ledger has one."""
        plan, entry, vouched = self.plan, self.in_queue, False
        if entry is not None:
            if not self.replaying:
                outer = [each.recorder.in_queue for each in scopes[1:] if each.plan.pending is plan.pending]
                entry.describe(scopes[0], key_repeats, outer)
            # With nothing more to wait for, the attempt follows at once, and needs no write of its own.
            await entry.open(mode, not (plan.guards or plan.ledger), deadline)
            record = entry.lease.record
            if self.replaying or plan.verify is not None:
                self.doubt, self.inner = record["doubt"], Standing(record.get("inner", CLEAR))
            else:
                self.twins_doubt = record["doubt"]
            self.keyed = bool(record.get("keyed"))
            vouched = self.replaying and record.get("reason") == "requeued" and not record["doubt"]
        if self.ledger is not None:
            self.in_ledger = lease = self.ledger._lease(self.call, scopes[0].clock)
            if done := await self.ledger._enter(lease, self.call, plan, mode, deadline, vouched):
                lease.end(mode, "give_back")
                self.in_ledger = None
                return Applied() if self.replaying else recorded_result(done, self.call)
            # The entry is marked last before an attempt. So if one was there, it knows better than the queue.
            self.doubt = (lease.record["doubt"] and not vouched) or (self.doubt and "was" not in lease.record)
        self.doubt |= self.keyed and self.key_is_stale
        self.opened = True
        return None

    @property
    def key_is_stale(self) -> bool:
        """Whether the server may have forgotten the key."""
        return self.replaying and self.in_queue is not None and self.in_queue.age > self.in_queue.queue._key_ttl

    def unknown_outcome(self) -> RetryPolicyError:
        """What the call ends with if an earlier call's doubt can't be resolved."""
        if self.ledger is None:
            return RetryPolicyError("an earlier attempt's outcome is unknown")
        return refusal(UNKNOWN, self.call, "unsafe")

    # Around each attempt.

    async def begin(self, mode: Mode) -> bool:
        """Note that an attempt is about to begin. False if a lease is lost."""
        leases = [lease for lease in self._leases() if not (lease.record["busy"] and lease.is_fresh)]
        return await self._renew(mode, leases, busy=True)

    async def rest(self, mode: Mode, wait: float, inner: Standing) -> bool:
        """Note a wait, during which no attempt is under way."""
        self.inner = min(self.inner, inner)
        return await self._renew(mode, self._leases(), busy=False, wait=wait)

    async def expect(self, mode: Mode, inner: Standing) -> bool:
        """An inner call that is not safe to repeat is about to begin. A replay after a crash has to know."""
        if self.closed:
            return True
        self.inner = max(self.inner, inner)
        for lease in self._leases():
            # The ledger's entry is in doubt all through the attempt, so it has only to be still ours.
            is_known = lease is self.in_ledger or lease.record.get("inner", CLEAR) >= inner
            if not (is_known and lease.is_fresh):
                await self._hold(mode, lease, {} if is_known else {"inner": int(self.inner)})
        return not self.lost

    @property
    def usual_delay(self) -> float:
        """How long `begin` may take on a store that is well: for each lease, a batch to wait for, and its own."""
        return sum(2 * lease.record_set.writer.usual_time for lease in self._leases())

    def sending(self) -> None:
        self.earlier_doubt, self.doubt, self.sent = self.doubt, True, True

    def not_sent(self) -> None:
        self.doubt, self.sent = self.earlier_doubt, False

    def tried(self, may_be_applied: bool) -> None:
        self.doubt = self.earlier_doubt or may_be_applied

    def reason_to_park(self, verdict: Verdict, errors: Sequence[BaseException]) -> Reason | None:
        """For a failure that is not retried now, but is no reason to give the call up for dead."""
        if self.in_queue is None:
            return None
        if self.lost:
            return "lease_lost"
        if self.replaying and verdict.status == 401:  # the token may have expired while the call was parked
            return "unauthorized"
        return next((error._reason for error in errors if isinstance(error, _NOT_ITS_OWN_FAILURE)), None)

    def _for_a_replay(self, inner: Standing) -> Record:
        return {"doubt": self.doubt or self.twins_doubt, "inner": int(inner), "keyed": self.keyed}

    def _leases(self) -> list[Lease]:
        return [lease for lease in (self.in_queue and self.in_queue.lease, self.in_ledger) if lease]

    async def _renew(self, mode: Mode, leases: list[Lease], busy: bool, wait: float = 0.0) -> bool:
        for lease in leases:
            fields: Record = {"busy": busy, "doubt": self.doubt}
            if lease is not self.in_ledger and self.in_queue is not None:
                fields |= self._for_a_replay(self.inner)
                if self.replaying:  # a replay counts once it may have sent, so that one that crashes counts too
                    fields["replays"] = self.in_queue.replays + (busy or self.sent)
            if not await self._hold(mode, lease, fields, wait):
                break
        return not self.lost

    async def _hold(self, mode: Mode, lease: Lease, fields: Record, wait: float = 0.0) -> bool:
        try:
            self.lost |= not (await lease.hold(mode, "renew", fields, wait)).moved
        except StoreError as error:
            lease.record_set.complain(error)
            self.lost = True
        return not self.lost

    # The ways out. All the endings are sent before any is waited for, so that a cancellation can't part them.

    async def succeed(self, mode: Mode, value: Any) -> None:
        self.closed, endings = True, []
        if self.ledger is not None and self.in_ledger is not None:
            endings.append(self.ledger._record(mode, self.in_ledger, value))
        if self.in_queue is not None:
            endings.append(self.in_queue.end(mode, "clear"))
        await _wait_for(mode, endings)

    async def fail(self, mode: Mode, failure: Failure, transient: bool) -> CallParked | None:
        """A `transient` failure is one that a replay may get past."""
        last = failure.attempts[-1] if failure.attempts else None
        detail = (f"status {last.status}" if last.status else last.error_type) if last else None
        await _wait_for(mode, self._end(mode, transient, failure.reason, detail, failure.retry_after))
        if self.in_queue is None or self.in_queue.lease.ending is None or not self.may_be_sent_later:
            return None
        parked = self.in_queue.parked(f"{failure.name} is parked", self.in_queue.lease.ending.after)
        if failure.reason == "quota_spent":  # which excuses an outer call's replays too
            parked._reason = failure.reason
        return parked

    def abandon(self, mode: Mode, error: BaseException | None, safe_to_replay: bool) -> None:
        """The call was cancelled, interrupted or refused, or a callback or the store failed."""
        if self.closed:
            return
        interrupted, detail = error is None or interrupts.passes_through(error), type(error).__name__
        refused_as = error._reason if isinstance(error, LedgerError) else None
        may_pass = interrupted or isinstance(error, StoreError | Taken) or refused_as == "max_time"
        # If nothing was sent, only a replay that can never start and a live call that was cut short have an ending.
        has_an_ending = not may_pass if self.replaying else self.opened and interrupted
        if self.sent or has_an_ending:
            reason = "interrupted" if may_pass else "final"
            if (may_pass and not safe_to_replay) or refused_as == "unsafe":
                may_pass, reason, self.doubt = False, "unsafe", True
            endings = self._end(mode, may_pass, reason, detail, None)
        else:
            endings = self._leave_unsent(mode, park=interrupted and not self.replaying, detail=detail)
            self.may_be_sent_later = self.in_queue is not None and (interrupted or isinstance(error, CallParked))
        for ending in endings:
            mode.finish(ending)

    def _leave_unsent(self, mode: Mode, park: bool, detail: str) -> list[Future[Any]]:
        """A call that is interrupted is kept. One that is refused is its caller's again."""
        self.closed, endings = True, self._end_in_ledger(mode)
        if self.in_queue is not None and park:
            endings.append(self.in_queue.park_unopened(mode, {"reason": "interrupted", "detail": detail}))
        elif self.in_queue is not None and (self.replaying or self.in_queue.is_described):
            endings.append(self.in_queue.end(mode, "give_back"))
        return endings

    def _end(
        self, mode: Mode, transient: bool, reason: str, detail: str | None, hint: float | None
    ) -> list[Future[Any]]:
        self.closed, endings = True, self._end_in_ledger(mode)
        if (entry := self.in_queue) is not None:
            # A call whose inner calls rule out a replay is not parked, unless it has yet to get past them itself.
            inner = CLEAR if self.sent else self.inner
            fields = {"reason": reason, "detail": detail, **self._for_a_replay(inner)}
            endings.append(entry.fail(mode, transient, self.sent, hint, fields))
            self.may_be_sent_later = entry.lease.ending is not None and entry.lease.ending.name == "park"
        return endings

    def _end_in_ledger(self, mode: Mode) -> list[Future[Any]]:
        if self.in_ledger is None:
            return []
        if not self.sent:
            return [self.in_ledger.end(mode, "give_back")]
        runs_again = self.plan.idempotent and self.plan.verify is None
        return [self.in_ledger.end(mode, "bury" if self.doubt and not runs_again else "release", doubt=True)]


async def _wait_for(mode: Mode, endings: list[Future[Any]]) -> None:
    for ending in endings:
        with contextlib.suppress(StoreError):  # the keeper goes on trying
            await mode.result(ending)
