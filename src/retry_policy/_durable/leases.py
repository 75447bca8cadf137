"""Records in a store, and the leases that this process holds on them."""

import functools
import itertools
import os
import threading
import time
import weakref
from typing import Any

from .. import _validate
from .._errors import StoreError
from .._runtime.ambient import after_fork
from .._runtime.clock import REAL, Clock
from .._runtime.logs import logger
from .._storage.store import Space, checked
from . import records
from .records import Move, Record

_FINAL_TRIES = 100


class RecordSet:
    """What queue and ledger have in common. One thread renews all its leases, and ends when there are none."""

    def __init__(self, store: object, kind: str, name: object, lease: object) -> None:
        self.store = checked(store)
        self.name = _validate.text("name", name)
        self.space = Space(f"{kind}/{self.name}", durable=True, indexed=kind == "pending")
        self.lease = _validate.seconds("lease", lease, low=0.05)
        self._forget_leases()
        _record_sets.add(self)

    def _forget_leases(self) -> None:
        self._lock = threading.RLock()
        self._held: set[Lease] = set()
        self._keeper: threading.Thread | None = None

    def now(self, clock: Clock) -> float:
        return self.store.now() if clock is REAL else clock.time()

    def send(self, key: str, event: str, clock: Clock, owner: str = "", after: float = 0, /, **fields: Any) -> Move:
        step = functools.partial(records.advance, self.space, event, owner, after, fields)
        if clock is REAL:
            return self.store.update(self.space, key, step)
        now = clock.time()
        return self.store.update(self.space, key, lambda value, _: step(value, now))

    def hold(self, lease: "Lease") -> None:
        records.live.add(lease.owner)
        with self._lock:
            self._held.add(lease)
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="retry_policy-leases", daemon=True)
                self._keeper.start()

    def let_go(self, lease: "Lease") -> None:
        records.live.discard(lease.owner)
        with self._lock:
            self._held.discard(lease)

    def _keep(self) -> None:
        while True:
            time.sleep(self.lease / 4)
            with self._lock:
                if not (leases := list(self._held)):
                    self._keeper = None
                    return
            try:
                for lease in leases:
                    lease.beat()
            except StoreError as error:
                logger.warning("leases in %r could not be renewed: %s", self.space.name, error)


class Lease:
    """One caller's hold on one record. Its methods block, and take turns, as the keeper thread calls them too."""

    def __init__(self, record_set: RecordSet, key: str, clock: Clock) -> None:
        self.record_set = record_set
        self.key = key
        self.clock = clock
        self.owner = f"{_process}-{next(_serial)}"
        self.record: Record = {}
        self.held = False
        self.ending: tuple[str, float, Record] | None = None
        self._turn = threading.RLock()
        self._beat_at = 0.0
        self._tries = 0

    def take(self, event: str, /, **fields: Any) -> Move | None:
        with self._turn:
            if self.ending:  # cancelled while this was on its way
                return None
            try:
                move = self.record_set.send(self.key, event, self.clock, self.owner, self.record_set.lease, **fields)
            except StoreError:
                if event == "start":  # the write may have got through, though the caller is told that it failed
                    self.ending = "release", 0, {}
                    self.record_set.hold(self)
                raise
            if move.moved:
                self.held, self.record, self._beat_at = True, move.record, time.monotonic() + self.record_set.lease / 4
                self.record_set.hold(self)
            return move

    def renew(self, extra: float = 0, /, **fields: Any) -> bool:
        """False if the record is no longer ours."""
        with self._turn:
            if self.held:
                length = self.record_set.lease + extra
                self.held = self.record_set.send(self.key, "renew", self.clock, self.owner, length, **fields).moved
                self._beat_at = time.monotonic() + extra + self.record_set.lease / 4
            return self.held

    def end(self, event: str, after: float = 0, /, **fields: Any) -> None:
        """Send the last event. If the store is down, the keeper goes on trying."""
        with self._turn:
            if not self.ending:
                self.ending, self.held = (event, after, fields), False
                try:
                    if self.record:
                        self.beat()
                except StoreError as error:
                    logger.warning("a record in %r could not be updated yet: %s", self.record_set.space.name, error)

    def beat(self) -> None:
        with self._turn:
            if self.ending:
                self._tries += 1
                if self._tries >= _FINAL_TRIES:
                    self.record_set.let_go(self)
                event, after, fields = self.ending
                self.record_set.send(self.key, event, self.clock, self.owner, after, **fields)
                self.record_set.let_go(self)
            elif time.monotonic() >= self._beat_at:
                self.renew()


_record_sets: weakref.WeakSet[RecordSet] = weakref.WeakSet()
_serial = itertools.count()
_process = os.urandom(8).hex()


@after_fork
def _leave_the_parents_leases() -> None:
    global _process
    _process = os.urandom(8).hex()
    records.live.clear()
    for record_set in list(_record_sets):
        record_set._forget_leases()
