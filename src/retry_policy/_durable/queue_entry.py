"""One call's record in the pending queue, from before its first attempt to its ending."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from .._errors import CallParked
from .._runtime.waiting import AWAITING, Mode
from .._scope import Scope
from .ids import twin_hash
from .leases import Lease
from .queue import PendingQueue
from .records import Move, Record, inner_records
from .replay import Taken
from .senders import summary
from .view import log_death

_FIRST_DELAY, _LONGEST_DELAY = 30.0, 3600.0  # between replays
# Somebody has to renew a token or buy credit. For a week, such replays are not held against the call.
_EXCUSES, _EXCUSED_FOR = ("unauthorized", "quota_spent"), 7 * 86400.0


class QueueEntry:
    """A live call makes a record, or joins the one that its twins have left. A replay claims one."""

    def __init__(self, queue: PendingQueue, scope: Scope, replayed: Lease | None) -> None:
        self.queue = queue
        self.replaying = replayed is not None
        self.lease = replayed or Lease(queue._records, queue._ids.new(scope.clock), scope.clock)
        self.replays = 0  # before this one
        self.age = 0.0  # of the record, when it was taken
        self._fields: Record = {}
        self._outer: Sequence[QueueEntry] = ()  # the calls around it, in the same queue
        self._made: dict[str, str] = {}  # the functions of the calls that this run has made inside it, by their id
        self._cleared: set[str] = set()
        self._id: Future[str] | None = None  # on its way from the store

    def describe(self, scope: Scope, key_repeats: bool, outer: Sequence["QueueEntry"]) -> None:
        """Raises if the arguments can't be stored."""
        fields = self.queue._describe(scope.target, scope.args, scope.kwargs)
        fields |= {"key": scope.key, "policy": summary(scope.plan), "replays": 0, "inner": 0}
        fields["outer"], self._outer = [each.lease.key for each in outer], outer
        if key_repeats:
            fields["twin"] = twin_hash(fields)
        self._fields = fields

    @property
    def is_described(self) -> bool:
        return bool(self._fields)

    async def open(self, mode: Mode, busy: bool, deadline: float) -> None:
        lease = self.lease
        if self.replaying:
            if not (await lease.hold(mode, "claim", {"busy": busy})).moved:
                raise Taken
        else:
            await self._join(mode, busy, deadline)
            for outer in self._outer:
                outer._made[lease.key] = lease.record["function"]
                outer._cleared.discard(lease.key)
        self.replays = lease.record["replays"] - (self.replaying and busy)
        self.age = lease.record["due"] - self.queue._records.lease - lease.record["created"]

    async def _join(self, mode: Mode, busy: bool, deadline: float) -> None:
        lease, ids = self.lease, self.queue._ids
        while True:
            if "twin" in self._fields:
                self._id = ids.shared(mode, self._fields["twin"], ids.new(lease.clock))
                lease.key, self._id = await mode.result(self._id), None
            move = await lease.hold(mode, "join", self._fields | {"busy": busy})
            if move.moved:
                return
            if move.state == "damaged":  # it is kept for a person, and this call gets a record of its own
                lease.key = ids.new(lease.clock)
                del self._fields["twin"]
            elif not await lease.wait_for_twin(mode, deadline):
                raise self.parked("another caller is sending this call", None)

    def parked(self, why: str, wait: float | None) -> CallParked:
        error = CallParked(f"{why} as {self.lease.key}", wait)
        error.id = self.lease.key
        return error

    def end(self, mode: Mode, event: str, after: float = 0.0, /, **fields: Any) -> Future[Move]:
        for outer in self._outer if event == "clear" else ():
            outer._cleared.add(self.lease.key)
        if self._made:
            fields["inside"] = self._settle_inner_records(mode)
        self.lease.after_end = functools.partial(self.queue._ids.follow, self.lease.key)
        return self.lease.end(mode, event, after, **fields)

    def _settle_inner_records(self, mode: Mode) -> dict[str, str]:
        """Returns those that are left.

        If this run has called a function with other arguments than before, as with a timestamp, the earlier call must
        not be sent as well.
        """
        earlier, made = inner_records(self.lease.record), self._made.copy()
        changed = {function for id, function in made.items() if id not in earlier}
        for id in [id for id, function in earlier.items() if id not in made and function in changed]:
            self.queue._supersede(mode, id, "its outer call has made it again with other arguments")
            del earlier[id]
        return {id: function for id, function in (earlier | made).items() if id not in self._cleared}

    def fail(self, mode: Mode, transient: bool, sent: bool, hint: float | None, fields: Record) -> Future[Move]:
        """Park the call if a replay may get past its failure, and otherwise set it aside."""
        replays, excused, delay = self.replays, self.lease.record.get("excused", 0), 0.0
        if self.replaying and sent:
            is_excused = fields["reason"] in _EXCUSES and self.age < _EXCUSED_FOR
            replays, excused = replays + (not is_excused), excused + is_excused
            delay = min(_FIRST_DELAY * 2 ** min(replays + excused - 1, 20), _LONGEST_DELAY)
            if transient and replays >= self.queue._max_replays:
                transient, fields = False, fields | {"reason": "max_replays"}
        fields = fields | {"replays": replays, "excused": excused, "busy": False}
        if transient:
            return self.end(mode, "park", max(hint or 0, delay), **fields)
        log_death(self.lease.key, self.lease.record | fields)
        return self.end(mode, "bury", **fields)

    def park_unopened(self, mode: Mode, fields: Record) -> Future[Any]:
        """A live call was interrupted on its way to the store. How far it had got is not known, so start again."""

        def park(mode: Mode) -> Future[Move]:
            self.lease.send(mode, "join", self._fields | {"busy": False})
            return self.end(mode, "park", **fields, busy=False)

        def with_the_id(id: Future[str]) -> None:
            self.lease.key = self.lease.key if id.exception() else id.result()
            park(AWAITING)

        if self._id is None:
            return park(mode)
        self._id.add_done_callback(with_the_id)
        return self._id
