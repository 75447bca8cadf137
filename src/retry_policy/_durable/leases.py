"""Records in a store, and the leases that this process holds on them."""

import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import _validate
from .._errors import StoreError
from .._runtime.ambient import after_fork
from .._runtime.clock import REAL, Clock
from .._runtime.logs import logger
from .._runtime.waiting import AWAITING, Mode
from .._storage.store import Space, Step, checked
from .._storage.writer import Writer
from . import records
from .records import Event, Move, Record

_FINAL_TRIES = 100
_FIRST_POLL, _SLOWEST_POLL = 0.002, 0.25


class RecordSet:
    """What queue and ledger have in common."""

    def __init__(self, store: object, kind: str, name: object, lease: object) -> None:
        self.store = checked(store)
        self.name = _validate.text("name", name)
        self.space = Space(f"{kind}/{self.name}", durable=True, indexed=kind == "pending")
        self.lease = _validate.seconds("lease", lease, low=0.05)
        self.writer = Writer(self.store, self.space)
        self._quiet_until = 0.0

    def now(self, clock: Clock) -> float:
        return self.store.now() if clock is REAL else clock.time()

    def step(self, event: Event) -> Step[Move]:
        return functools.partial(records.advance, self.space, event)

    def send(self, mode: Mode, key: str, step: Step[Move], clock: Clock) -> Future[Move]:
        return self.writer.submit(key, _on_clock(step, clock), mode.may_block)

    def look(self, keys: list[str], clock: Clock) -> dict[str, Move]:
        """Blocks."""
        found = self.store.update_many(self.space, dict.fromkeys(keys, _on_clock(self.step(records.LOOK), clock)))
        for refusal in (each for each in found.values() if isinstance(each, StoreError)):
            raise refusal
        return {key: found[key] for key in keys}

    def complain(self, error: BaseException) -> None:
        """Once for all the records that an outage holds up."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + self.lease
            logger.warning("records in %r could not be brought up to date yet: %s", self.space.name, error)


def _on_clock(step: Step[Move], clock: Clock) -> Step[Move]:
    """A policy's own clock takes the place of the store's."""
    if clock is REAL:
        return step
    now = clock.time()
    return lambda value, _: step(value, now)


class Lease:
    """One caller's hold on one record. Its events reach the store in order, so one may follow before a reply is in."""

    def __init__(self, record_set: RecordSet, key: str, clock: Clock) -> None:
        self.record_set = record_set
        self.key = key
        self.clock = clock
        self.owner = f"{_process}-{next(_serial)}"
        self.record: Record = {}  # as it was last seen
        self.was_taken = False
        self.ending: Event | None = None
        self.after_end: Callable[[Mode, Move], object] | None = None
        self._held = False
        self._sure_until = -math.inf  # on its own clock
        self._extend_at = 0.0
        self._on_its_way = False  # an ending, or the keeper's renewal
        self._tries = 0
        self._poll = _FIRST_POLL

    @property
    def is_fresh(self) -> bool:
        """Whether the lease is sure to last a while yet, though the process may have been paused."""
        return self.clock.monotonic() < self._sure_until

    def send(self, mode: Mode, name: str, fields: Record, extra: float = 0.0) -> Future[Move]:
        """Ask for the lease, or for more of it. The reply may be lost, so from now on `end` must follow."""
        keeper.add(self)
        as_seen = self.record.get("due") if name == "claim" else None  # a replay has prepared for what it saw
        return self._send(mode, Event(name, fields, self.owner, self.record_set.lease + extra, as_seen))

    async def hold(self, mode: Mode, name: str, fields: Record, extra: float = 0.0) -> Move:
        """`send`, and note whether the record is ours."""
        began, length = self.clock.monotonic(), self.record_set.lease
        move = await mode.result(self.send(mode, name, fields, extra))
        self._held = move.moved
        if move.moved:
            self.record, self.was_taken = move.record, True
            self._sure_until, self._extend_at = began + extra + length / 2, time.monotonic() + extra + length / 4
        return move

    async def wait_for_twin(self, mode: Mode, deadline: float) -> bool:
        """Pause while another call has the record. False if there is no time for that."""
        if self.clock.monotonic() + self._poll > deadline:
            return False
        await mode.sleep(self.clock, self._poll)
        self._poll = min(2 * self._poll, _SLOWEST_POLL)
        return True

    def end(self, mode: Mode, name: str, after: float = 0.0, /, **fields: Any) -> Future[Move]:
        """Send the last event. If the store is down, the keeper goes on trying."""
        self.ending, self._held = Event(name, fields, self.owner, after), False
        return self._send_ending(mode, self.ending)

    def tend(self) -> None:
        """The keeper's turn. It does not wait, so that all that it sends goes in a few batches."""
        if self._on_its_way:
            return
        if self.ending:
            self._send_ending(AWAITING, self.ending)
        elif self._held and time.monotonic() >= self._extend_at:
            self._on_its_way = True
            extension = Event("extend", {}, self.owner, self.record_set.lease)
            self._send(AWAITING, extension).add_done_callback(self._extended)

    def _send(self, mode: Mode, event: Event) -> Future[Move]:
        return self.record_set.send(mode, self.key, self.record_set.step(event), self.clock)

    def _extended(self, future: Future[Move]) -> None:
        self._on_its_way = False
        if error := future.exception():
            self.record_set.complain(error)

    def _send_ending(self, mode: Mode, ending: Event) -> Future[Move]:
        self._on_its_way, self._tries = True, self._tries + 1
        try:
            future = self._send(mode, ending)
        except BaseException:
            self._on_its_way = False
            raise
        if future.done():
            self._ended(mode, future)
        else:
            future.add_done_callback(functools.partial(self._ended, AWAITING))  # the writer's thread must not block
        return future

    def _ended(self, mode: Mode, future: Future[Move]) -> None:
        error = future.exception()
        if error is None or self._tries >= _FINAL_TRIES:
            keeper.remove(self)
        else:
            self._on_its_way = False
        if error is None and self.after_end is not None:
            self.after_end(mode, future.result())
        elif error is not None and self.was_taken:
            self.record_set.complain(error)


class Keeper:
    """One thread that renews all the leases of this process, and ends when there are none."""

    def __init__(self) -> None:
        self._leases: set[Lease] = set()
        self._lock = threading.RLock()
        self._pause = math.inf  # between its rounds. Infinite while there is no thread
        self._hurry = threading.Event()

    def add(self, lease: Lease) -> None:
        records.live.add(lease.owner)
        with self._lock:
            self._leases.add(lease)
            if (pause := lease.record_set.lease / 4) < self._pause:
                if self._pause == math.inf:
                    self._start()
                else:
                    self._hurry.set()
                self._pause = pause

    def remove(self, lease: Lease) -> None:
        records.live.discard(lease.owner)
        self._leases.discard(lease)

    def tend(self) -> None:
        for lease in self._leases.copy():
            lease.tend()

    def _start(self) -> None:
        threading.Thread(target=self._keep, name="retry_policy-leases", daemon=True).start()

    def _keep(self) -> None:
        while True:
            with self._lock:
                self._hurry.clear()
                pause = self._pause
            if self._hurry.wait(pause):
                continue
            with self._lock:
                if not self._leases:
                    self._pause = math.inf
                    return
            try:
                self.tend()
            except RuntimeError as error:  # no thread could be started. The next round may have better luck
                logger.warning("leases could not be renewed: %s", error)


keeper = Keeper()
_serial = itertools.count()
_process = os.urandom(8).hex()


@after_fork
def _leave_the_parents_leases() -> None:
    global keeper, _process
    keeper, _process = Keeper(), os.urandom(8).hex()
    records.live.clear()
