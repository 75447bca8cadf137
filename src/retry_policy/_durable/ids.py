"""The ids of a queue's records.

An id starts with the time, so that a scan finds the oldest first. Calls with the same function, key and arguments must
share a record all the same. So while they have one, a row in another space leads from their hash to its id.
"""

import os
from concurrent.futures import Future

from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .._storage import codec
from .._storage.store import KEEP, Row, Space, Store
from .._storage.writer import Writer
from .records import Move, Record


def twin_hash(description: Record) -> str:
    return codec.digest([description["function"], description["key"], description["arguments"]])


class Ids:
    """Hands out the ids of one queue."""

    def __init__(self, store: Store, queue: str) -> None:
        self._writer = Writer(store, Space(f"ids/{queue}"))  # the record's own commit makes this one durable too
        self._latest = 0

    def new(self, clock: Clock) -> str:
        self._latest = moment = max(self._latest + 1, int(clock.time() * 1e6))
        return f"{moment:014x}{os.urandom(5).hex()}"

    def shared(self, mode: Mode, twin: str, proposal: str) -> Future[str]:
        """The id that these twins have, or else the proposed one."""
        return self._writer.submit(twin, lambda id, _: (KEEP, id) if id else (Row(proposal), proposal), mode.may_block)

    def follow(self, id: str, mode: Mode, move: Move) -> None:
        """Keep the row for as long as the record, now that the record has moved."""
        if not (move.moved and isinstance(twin := move.record.get("twin"), str)):
            return
        if move.deleted:
            self._writer.submit(twin, lambda held, _: (None if held == id else KEEP, None), mode.may_block)
        else:  # a twin that succeeded just before may have removed it
            self.shared(mode, twin, id)
