import threading

import pytest

from retry_policy import StoreError
from retry_policy._storage.writer import Writer
from retry_policy.stores import MemoryStore, Row, Space
from tests.support.script import Script


class Slow(MemoryStore):
    """Holds its first batch until the gate opens."""

    _is_instant = False

    def __init__(self, *failures):
        super().__init__()
        self.batches, self.entered, self.gate = [], threading.Event(), threading.Event()
        self.script = Script(*failures, None)

    def update_many(self, space, steps):
        self.batches.append(len(steps)), self.entered.set(), self.gate.wait(60), self.script()
        return super().update_many(space, steps)


def add(value, now):
    return Row(str(int(value or 0) + 1)), int(value or 0)


def test_what_arrives_meanwhile_shares_one_batch_and_keeps_its_order():
    writer = Writer(store := Slow(), Space("s"))
    futures = [writer.submit("a", add)]
    store.entered.wait(60)
    futures += [writer.submit(key, add) for key in "abab"]
    broken, last = writer.submit("a", Script(KeyError)), writer.submit("a", add)
    store.gate.set()
    assert ([future.result() for future in futures], last.result(), store.batches) == ([0, 1, 0, 2, 1], 3, [1, 2])
    assert type(broken.exception()) is KeyError


def test_a_store_that_fails_or_is_interrupted_does_not_block_the_next_caller():
    writer = Writer(store := Slow(KeyboardInterrupt, OSError("hunter2")), Space("s"))
    store.gate.set()
    with pytest.raises(KeyboardInterrupt):
        writer.submit("a", add, may_block=True)
    with pytest.raises(StoreError, match=r"raised OSError$"):
        writer.submit("a", add).result()
    assert writer.submit("a", add, may_block=True).result() == 0
