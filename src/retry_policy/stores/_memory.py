"""The store in memory."""

import bisect
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .._runtime.ambient import after_fork
from .._storage.store import KEEP, Space, Step, Store, T


class MemoryStore(Store):
    """A store that lasts as long as the process, for tests."""

    address = "memory"
    _is_instant = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rows: dict[tuple[str, str], tuple[str, float, float]] = {}  # value, due, expiry
        self._index: defaultdict[str, list[str]] = defaultdict(list)
        self._sweep_at = 1024
        _stores.add(self)

    def update_many(self, space: Space, steps: Mapping[str, Step[Any]]) -> Mapping[str, Any]:
        return {key: self._update(space, key, step) for key, step in steps.items()}

    def _update(self, space: Space, key: str, step: Step[T]) -> T:
        with self._lock:
            now, old = self.now(), self._rows.get((space.name, key))
            row, result = step(old[0] if old and old[2] > now else None, now)
            if row is KEEP:
                return result
            if row is None:
                self._rows.pop((space.name, key), None)
            else:
                self._rows[space.name, key] = row.value, row.due or 0.0, now + (row.ttl or math.inf)
            if space.indexed and row and not old:
                bisect.insort(self._index[space.name], key)
            elif space.indexed and old and not row:
                del self._index[space.name][bisect.bisect_left(self._index[space.name], key)]
            if len(self._rows) > self._sweep_at:
                self._rows = {name: kept for name, kept in self._rows.items() if kept[2] > now}
                self._sweep_at = 2 * len(self._rows) + 1024
            return result

    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        with self._lock:
            keys = self._index[space.name]
            start = bisect.bisect_right(keys, after)
            return [(key, self._rows[space.name, key][1]) for key in keys[start : start + limit]]

    def count(self, space: Space) -> int:
        with self._lock:
            return sum(self._rows[space.name, key][1] < math.inf for key in self._index[space.name])

    def now(self) -> float:
        return time.time()


_stores: weakref.WeakSet[MemoryStore] = weakref.WeakSet()


@after_fork
def _new_locks() -> None:
    for store in list(_stores):
        store._lock = threading.RLock()
