"""A program on several workers that share a store. At any step one may crash, pause, or lose the store's reply.

One worker runs at a time. The others get their turn while it is paused, and once it has ended.
"""

import asyncio
import contextlib
import contextvars
import json
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from retry_policy import RateLimiter, StoreError
from retry_policy._durable import leases, records
from retry_policy.stores import MemoryStore, Store
from tests.simulation.interpreter import Interpreter, Reports, complete
from tests.simulation.programs import Group, Write
from tests.simulation.server import Server
from tests.support.virtual_loop import VirtualLoop

LEASE = 2.0
MISHAPS = {
    "before the store": ["crash", "pause", "store is down"],
    "after the store": ["crash", "store's reply is lost"],
    "in a wait": ["crash", "pause"],
    "before a request": ["crash", "pause"],
    "after a request": ["crash", "pause"],
}


class Crash(BaseException):
    """All that a dead worker tries to do ends in this."""


class HandKeeper(leases.Keeper):
    def _start(self):
        pass  # its worker calls `tend`


class Connection(Store):
    """One worker's way to the store."""

    address, _is_instant = "simulated", True

    def __init__(self, worker, store):
        self.worker, self.store = worker, store

    def update_many(self, space, steps):
        self.worker.reach("before the store")
        results = self.store.update_many(space, steps)
        self.worker.reach("after the store")
        return results

    def scan(self, *args):
        return self.store.scan(*args)

    def count(self, space):
        return self.store.count(space)

    def now(self):
        return self.store.now()


class Worker(Interpreter):
    """A process, with its own policies and leases. It is their clock too."""

    def __init__(self, world, is_another_release=False):
        self.world, self.is_dead, self.running, self.keeper = world, False, [], HandKeeper()
        self.limiter = RateLimiter(1, per=0.7)
        super().__init__(
            world.program, asyncio.sleep, world.server, world.reports, Connection(self, world.store), LEASE
        )
        for call in world.program.calls() if is_another_release else ():
            if call.pending and world.dice.random() < 0.4:
                self.queue._senders._by_function.pop(f"tests.simulation.interpreter:call_{call.id}", None)
            elif call.pending:  # it has a new use for the function, under a laxer policy
                function = self.functions[call.id]
                self.policies[call.id].replace(idempotent=True)(getattr(function, "__wrapped__", function))

    def options(self, call):
        return {"clock": self, "limiter": self.limiter if call.limited else None}

    def run(self, job):
        def in_its_process():
            with contextlib.suppress(Crash, StoreError, BaseExceptionGroup):
                if not self.is_async:
                    complete(job(self))
                else:
                    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                        runner.get_loop().set_exception_handler(lambda loop, context: None)
                        runner.run(job(self))
                self.keeper.tend()

        own_state = mock.patch.object(leases, "keeper", self.keeper), mock.patch.object(records, "live", set())
        with own_state[0], own_state[1], ThreadPoolExecutor(1) as thread:
            thread.submit(contextvars.Context().run, in_its_process).result()

    def reach(self, point):
        mishap = None if self.is_dead else self.world.mishap(point)
        if mishap == "crash":
            self.is_dead = True
            self.world.reports.parked.update(self.world.running_calls("pending"))  # these must be sent in the end
        elif mishap == "pause":
            self.world.pause(self)
        elif mishap:
            raise StoreError(mishap)
        if self.is_dead:
            raise Crash

    def time(self):
        return self.world.now

    monotonic = time

    def sleep(self, seconds):
        self.keeper.tend(), self.reach("in a wait")
        self.world.now += seconds

    async def asleep(self, seconds):
        with contextlib.suppress(Crash):  # it may be in a task that nobody awaits, so it dies at its next step
            self.keeper.tend(), self.reach("in a wait")
        end = self.world.now + seconds
        await asyncio.sleep(seconds)
        self.world.now = max(self.world.now, end)

    def receive(self, request):
        self.reach("before a request")
        fate = super().receive(request)
        self.reach("after a request")
        return fate

    async def body(self, call):
        if self.is_dead:
            raise Crash
        self.world.begun.add(call.id), self.running.append(call)
        try:
            return await super().body(call)
        finally:
            self.running.remove(call)

    def threads(self):
        return ThreadPoolExecutor(1)  # or else a pause would stop only one of them

    async def replay(self):
        concurrency = self.world.dice.choice([1, 3])
        await self.queue.areplay(concurrency=concurrency) if self.is_async else self.queue.replay()


class World:
    def __init__(self, program):
        self.program, self.server, self.reports, self.store = program, Server(program), Reports(), MemoryStore()
        self.dice, self.now, self.story = random.Random(f"{program.seed}/workers"), 1e6, []
        self.mishaps_left, self.chance = self.dice.randint(1, 4), self.dice.choice([0.02, 0.06, 0.15])
        self.begun = set()  # the calls whose function has been entered

    def mishap(self, point):
        if not self.mishaps_left or self.dice.random() > self.chance:
            return None
        self.mishaps_left -= 1
        self.story.append((mishap := self.dice.choice(MISHAPS[point]), point))
        if "store" in point:  # between the write that announces an attempt and the attempt, no one can tell
            for kind in ("pending", "ledger"):
                self.begun.update(call for call, record in self.running_calls(kind).items() if record["busy"])
        # A call that is cut short is sent again, with whatever the library could not know to be a write.
        for step in self.program.root.walk():
            if isinstance(step, Write) and (step.vouched or not step.declared):
                self.server.excused.add(step.id)
            elif isinstance(step, Group) and step.how == "detached":
                self.server.excused.update(step.writes())
        return mishap

    def running_calls(self, kind):
        """The records that the worker whose turn it is holds, by their call."""
        rows = [json.loads(row[0]) for (space, _), row in self.store._rows.items() if space.startswith(kind)]
        return {int(row["function"].rpartition("_")[2]): row for row in rows if row["owner"] in records.live}

    def pause(self, worker):
        # `verify` can't see a write that a paused attempt has yet to send.
        self.server.excused.update(write for call in worker.running if call.verify for write in call.writes())
        self.another_worker_replays(after=self.dice.choice([LEASE / 2, 2 * LEASE, 100]))

    def another_worker_replays(self, after):
        self.now += after
        Worker(self, is_another_release=self.mishaps_left > 0 and self.dice.random() < 0.3).run(Worker.replay)

    def run(self):
        """Returns a worker that has taken no part, to look at the queue with."""
        Worker(self).run(Worker.run_the_program)
        self.another_worker_replays(after=100)
        self.server.healthy, self.mishaps_left = True, 0
        onlooker = Worker(self)
        for _ in range(4):
            if len(onlooker.queue):
                self.another_worker_replays(after=4000)
        return onlooker
