"""Functions under a pending queue, whose attempts follow a script."""

import dataclasses
import json

import anyio

from retry_policy import (
    CallParked,
    CircuitBreaker,
    Ledger,
    PendingQueue,
    RateLimiter,
    current_key,
    fixed,
    key_from_args,
    retry_policy,
)
from retry_policy.stores import Row
from tests.support.script import Script, caught


class Shop:
    def __init__(self, store, *steps, queue=None, **options):
        self.queue, self.script, self.seen = PendingQueue(store, **queue or {}), Script(*steps), []
        self.policy = retry_policy(**{"max_tries": 1, "backoff": fixed(1), "pending": self.queue} | options)

        @self.policy
        def send(order, /, *more, client=None, **rest):
            self.seen.append((order, current_key()))
            self.arguments = order, more, client, rest
            return self.script()

        @self.policy
        async def asend(order):
            await anyio.lowlevel.checkpoint()
            return send.__wrapped__(order)

        self.send, self.asend = send, asend

    def park(self, *args, **kwargs):
        error = caught(self.send, *args or [1], **kwargs)
        assert type(error) is CallParked
        return error.id

    def replay(self, *args, **kwargs):
        return dataclasses.astuple(self.queue.replay(*args, **kwargs))

    def states(self):
        return [(call.state, call.reason) for call in self.queue.list()]

    def edit(self, id, change):
        def step(value, now):
            return Row(change if isinstance(change, str) else json.dumps(json.loads(value or "{}") | change), 0), None

        self.queue._records.store.update(self.queue._records.space, id, step)


SENT, PARKED, DEAD, SKIPPED, NOTHING = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (0, 0, 0, 0)


def send(order):
    return order


def everything(store):
    return retry_policy(
        idempotency_key=key_from_args("order"),
        pending=PendingQueue(store),
        ledger=Ledger(store),
        limiter=RateLimiter(1000, name="api", store=store, by=lambda call: "hunter2"),
        breaker=CircuitBreaker(name="api", store=store),
    )


def parks_and_replays(store):
    policy = everything(store)
    assert policy.call(send, 1) == 1
    policy.breaker.trip(), caught(policy.call, send, 2), policy.breaker.reset()
    policy.pending.requeue(policy.pending.list()[0].id)
    return policy.pending.replay().sent == 1
