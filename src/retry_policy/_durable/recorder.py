"""One call's dealings with its policy's ledger and pending queue."""

import functools
from collections.abc import Callable
from typing import Any

from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._errors import CallParked, LedgerError, RetryPolicyError, StoreError
from .._events import Applied, Call, Failure
from .._runtime import interrupts
from .._runtime.clock import Clock
from .._runtime.logs import logger
from .._runtime.waiting import Mode
from .leases import Lease
from .ledger import UNKNOWN, Ledger, recorded_result
from .queue import PendingQueue

_FIRST_DELAY, _LONGEST_DELAY = 30.0, 3600.0  # between replays

Jobs = list[tuple[Lease, Callable[[], Any]]]


class Recorder:
    """Holds a call's entry in the ledger and its record in the queue, and keeps them up to date."""

    def __init__(
        self, call: Call, clock: Clock, ledger: Ledger | None, queue: PendingQueue | None, replayed: Lease | None
    ) -> None:
        self.call = call
        self.clock = clock
        self.replaying = replayed is not None
        self.queue = queue
        self.ledger = ledger
        self.entry: Lease | None = None  # in the ledger
        self.record = replayed  # in the queue
        self.doubt = bool(replayed and replayed.record["doubt"])  # an attempt may have been applied
        self.key_is_stale = False  # the server may have forgotten the key
        self.earlier_doubt = False
        self.sent = False
        self.closed = False
        self.may_be_sent_later = False  # by a replay, now that the call has ended

    def sending(self) -> None:
        self.earlier_doubt, self.doubt, self.sent = self.doubt, True, True

    def not_sent(self) -> None:
        self.doubt, self.sent = self.earlier_doubt, False

    def tried(self, may_be_applied: bool) -> None:
        self.doubt = self.earlier_doubt or may_be_applied

    async def open(
        self, mode: Mode, target: Target, args: Args, kwargs: Kwargs, deadline: float, verifies: bool
    ) -> Applied | None:
        """Write the call down. Returns its result instead if the ledger has one."""
        ledger, queue = self.ledger, self.queue
        description = queue._describe(target, args, kwargs) if queue is not None and not self.replaying else None
        if ledger:
            self.entry, identity = ledger._lease(self.call, self.clock)
            vouched = self.record is not None and self.record.record.get("reason") == "requeued"
            try:
                if done := await ledger._enter(self.entry, identity, mode, deadline, verifies or vouched):
                    self.entry = None
                    return Applied() if self.replaying else recorded_result(done)
            except LedgerError as error:
                error.key = self.call.key
                raise
            self.doubt = self.doubt or (self.entry.record["doubt"] and not vouched)
        if queue is not None and description:
            self.record = Lease(queue._records, "", self.clock)
            description["key"] = self.call.key
            await mode.offload(queue._records.store._submit, functools.partial(queue._start, self.record, description))
        elif queue is not None and self.record:
            claimed = self.record.record
            self.key_is_stale = claimed["due"] - queue._records.lease - claimed["created"] > queue._key_ttl
        return None

    def unknown_outcome(self) -> RetryPolicyError:
        """What the call ends with if an earlier call's doubt can't be resolved."""
        if self.ledger is None:
            return RetryPolicyError("an earlier attempt's outcome is unknown")
        error = LedgerError(UNKNOWN)
        error.key = self.call.key
        return error

    async def renew(self, mode: Mode, wait: float | None) -> bool:
        """Note a wait, or with `None` the start of an attempt. False if another process has taken the call over."""
        leases = [lease for lease in (self.entry, self.record) if lease]
        fields = {"busy": wait is None, "doubt": self.doubt}
        try:
            submit = leases[0].record_set.store._submit
            return await mode.offload(submit, lambda: all(lease.renew(wait or 0, **fields) for lease in leases))
        except StoreError as error:
            logger.warning("a lease could not be renewed: %s", error)
            return False

    async def succeed(self, mode: Mode, value: Any) -> None:
        jobs: Jobs = []
        if self.ledger and self.entry:
            jobs.append((self.entry, functools.partial(self.ledger._record, self.entry, value)))
        if self.record:
            jobs.append((self.record, functools.partial(self.record.end, "clear")))
        await self._finish(mode, jobs)

    async def fail(self, mode: Mode, failure: Failure, transient: bool) -> CallParked | None:
        """A `transient` failure is one that a replay may get past."""
        last = failure.attempts[-1] if failure.attempts else None
        detail = (f"status {last.status}" if last.status else last.error_type) if last else None
        await self._finish(mode, self._endings(transient, failure.reason, detail, failure.retry_after))
        if not (self.record and self.record.ending and self.record.ending[0] == "park"):
            return None
        parked = CallParked(f"{failure.name} is parked as {self.record.key}", self.record.ending[1])
        parked.id = self.record.key
        return parked

    def abandon(self, mode: Mode, error: BaseException | None, safe_to_replay: bool) -> None:
        """The call was cancelled or interrupted, or a callback or the store failed."""
        if self.closed:
            return
        interrupted = error is None or interrupts.passes_through(error)
        transient, reason = (True, "interrupted") if interrupted or isinstance(error, StoreError) else (False, "final")
        if transient and not safe_to_replay:
            transient, reason, self.doubt = False, "unsafe", True
        jobs = self._endings(transient, reason, type(error).__name__, None)
        if not interrupted and self.record and not (self.sent or self.replaying):
            jobs[-1] = self.record, functools.partial(self.record.end, "release")  # the caller is told it was refused
            self.may_be_sent_later = False
        for lease, job in jobs:
            mode.detach(lease.record_set.store._submit, job)

    async def _finish(self, mode: Mode, jobs: Jobs) -> None:
        """One job, so that a cancellation can't come between the ledger's ending and the queue's."""
        self.closed = True
        if jobs:
            await mode.offload(jobs[0][0].record_set.store._submit, lambda: [job() for _, job in jobs])

    def _endings(self, transient: bool, reason: str, detail: str | None, hint: float | None) -> Jobs:
        jobs: Jobs = []
        if entry := self.entry:
            # The entry's own doubt is looked at late, as it may still be on its way from the store.
            def end_entry() -> None:
                with entry._turn:
                    doubt = self.doubt or (not self.sent and entry.record.get("doubt"))
                    entry.end("bury" if doubt else "release", doubt=True)

            jobs.append((entry, end_entry))
        if self.record:
            replays = self.record.record.get("replays", 0) - (self.replaying and not self.sent)
            delay = min(_FIRST_DELAY * 2 ** min(replays - 1, 20), _LONGEST_DELAY) if replays and self.sent else 0
            if transient and self.queue is not None and replays >= self.queue._max_replays:
                transient, reason = False, "max_replays"
            self.may_be_sent_later = transient
            fields = {"reason": reason, "detail": detail, "doubt": self.doubt, "replays": replays, "busy": False}
            ending = functools.partial(
                self.record.end, "park" if transient else "bury", max(hint or 0, delay), **fields
            )
            jobs.append((self.record, ending))
        return jobs
