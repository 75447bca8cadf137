"""One call's dealings with its policy's ledger and pending queue."""

import functools
from collections.abc import Callable
from typing import Any

from .._ambient import logger
from .._clock import Clock
from .._errors import CallParked, StoreError
from .._events import Applied, Call, Failure
from .._target import Args, Kwargs, Target
from .._waiting import Mode
from .book import Lease
from .ledger import Ledger, recorded_result
from .queue import PendingQueue

_FIRST_DELAY, _LONGEST_DELAY = 30.0, 3600.0  # between replays

Jobs = list[tuple[Lease, Callable[[], Any]]]


class Journal:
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
        self.stale = False  # the server may have forgotten the key
        self.earlier_doubt = False
        self.sent = False
        self.closed = False

    def sending(self) -> None:
        self.earlier_doubt, self.doubt, self.sent = self.doubt, True, True

    def tried(self, applied: bool) -> None:
        self.doubt = self.earlier_doubt or applied

    async def open(
        self, mode: Mode, call: tuple[Target, Args, Kwargs], deadline: float, verifies: bool
    ) -> Applied | None:
        """Write the call down. Returns its result instead if the ledger has one."""
        ledger, queue = self.ledger, self.queue
        description = queue._describe(*call) if queue is not None and not self.replaying else None
        if ledger:
            self.entry, identity = ledger._lease(self.call, self.clock)
            vouched = self.record is not None and self.record.record.get("reason") == "requeued"
            if done := await ledger._enter(self.entry, identity, mode, deadline, verifies or vouched):
                self.entry = None
                return Applied() if self.replaying else recorded_result(done)
            self.doubt = self.doubt or (self.entry.record["doubt"] and not vouched)
        if queue is not None and description:
            self.record = Lease(queue._book, "", self.clock)
            description["key"] = self.call.key
            await mode.offload(queue._book.store._submit, functools.partial(queue._start, self.record, description))
        elif queue is not None and self.record:
            claimed = self.record.record
            self.stale = claimed["due"] - queue._book.lease - claimed["created"] > queue._key_ttl
        return None

    async def renew(self, mode: Mode, wait: float | None) -> bool:
        """Note a wait, or with `None` the start of an attempt. False if another process has taken the call over."""
        leases = [lease for lease in (self.entry, self.record) if lease]
        fields = {"busy": wait is None, "doubt": self.doubt}
        try:
            submit = leases[0].book.store._submit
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

    async def fail(self, mode: Mode, failure: Failure, passing: bool) -> CallParked | None:
        """A `passing` failure is one that a replay may get past."""
        last = failure.attempts[-1] if failure.attempts else None
        detail = (f"status {last.status}" if last.status else last.error_type) if last else None
        await self._finish(mode, self._endings(passing, failure.reason, detail, failure.retry_after))
        if not (self.record and self.record.ending and self.record.ending[0] == "park"):
            return None
        parked = CallParked(f"{failure.name} is parked as {self.record.key}", self.record.ending[1])
        parked.id = self.record.key
        return parked

    def abandon(self, mode: Mode, error: BaseException | None) -> None:
        """The call was cancelled, or a callback or the store failed."""
        if self.closed:
            return
        passing = not isinstance(error, Exception) or isinstance(error, StoreError)
        jobs = self._endings(passing, "interrupted" if passing else "final", type(error).__name__, None)
        if isinstance(error, Exception) and self.record and not (self.sent or self.replaying):
            jobs[-1] = self.record, functools.partial(self.record.end, "release")  # the caller is told it was refused
        for lease, job in jobs:
            mode.detach(lease.book.store._submit, job)

    async def _finish(self, mode: Mode, jobs: Jobs) -> None:
        """One job, so that a cancellation can't come between the ledger's ending and the queue's."""
        self.closed = True
        if jobs:
            await mode.offload(jobs[0][0].book.store._submit, lambda: [job() for _, job in jobs])

    def _endings(self, passing: bool, reason: str, detail: str | None, hint: float | None) -> Jobs:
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
            if passing and self.queue is not None and replays >= self.queue._max_replays:
                passing, reason = False, "max_replays"
            fields = {"reason": reason, "detail": detail, "doubt": self.doubt, "replays": replays, "busy": False}
            ending = functools.partial(self.record.end, "park" if passing else "bury", max(hint or 0, delay), **fields)
            jobs.append((self.record, ending))
        return jobs
