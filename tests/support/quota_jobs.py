"""A bulk job against a server with a quota, in virtual time."""

import asyncio
import math
import random
from collections import deque
from dataclasses import dataclass, field

from retry_policy import RateLimiter, retry_policy
from retry_policy._runtime.ambient import ambient
from retry_policy.testing import FakeResponse
from tests.support.quotas import EPOCH, report
from tests.support.virtual_loop import VirtualLoop


@dataclass
class Job:
    kind: type
    limit: int
    per: float
    workers: int
    hints: bool
    change: float = 1  # what the limit is multiplied by, once half the rows are in
    rows: int = 1500
    seed: int = 0
    style: str | None = None  # in which each response reports the allowance
    trouble: str | None = None  # with those reports: "stale", "out of order", "absent" or "shared"
    jitter: float | None = None  # by which the way to the server varies. By default it is 10 to 90 ms
    tokens: bool = False  # each row uses 100 to 300 of the limit, and takes a second or two
    requests: list = field(default_factory=list, repr=False)  # (arrival, whether it was accepted)

    def run(self, decorate):
        """`decorate(send, loop)` wraps the function that sends one row. Returns 429s, lost rows and relative time."""
        dice, accepted, earlier = random.Random(self.seed), 0, deque(maxlen=4)
        quota = self.kind(self.limit, self.per, dice.random())
        costs = [dice.randint(100, 300) if self.tokens else 1 for _ in range(self.rows)]
        ambient._random.seed(self.seed), random.seed(self.seed)

        def headers(wait):
            found = report(self.style, quota, loop.now, "tokens" if self.tokens else "requests") if self.style else {}
            earlier.append(found)
            if self.trouble in ("stale", "absent") and dice.random() < 0.3:
                found = earlier[0] if self.trouble == "stale" else {}
            return found | ({"Retry-After": str(math.ceil(wait))} if wait and self.hints else {})

        async def send(cost):
            nonlocal accepted
            latency = dice.uniform(0.04, 0.12)
            outward = latency * dice.uniform(0.25, 0.75) if self.jitter is None else dice.uniform(0, self.jitter)
            await asyncio.sleep(outward)
            wait = quota.admit(loop.now, cost)
            response = FakeResponse(429 if wait else 200, headers(wait))
            response.used = cost
            self.requests.append((loop.now, not wait))
            accepted += not wait
            if accepted == self.rows // 2:
                quota.limit = int(self.limit * self.change)
            slow = not wait and (self.tokens or self.trouble == "out of order")
            await asyncio.sleep(dice.uniform(self.tokens, 2) if slow else max(latency - outward, 0.01))
            return response

        async def other_client():
            """It tries for a third of the limit."""
            for _ in range(100_000):
                await asyncio.sleep(dice.uniform(1, 5) * self.per / self.limit)
                quota.admit(loop.now)

        async def main():
            rows, call = iter(costs), decorate(send, loop)
            other = self.trouble == "shared" and asyncio.create_task(other_client())

            async def worker():
                for cost in rows:
                    await call(cost)

            await asyncio.gather(*(worker() for _ in range(self.workers)))
            other and other.cancel()

        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            loop = runner.get_loop()
            runner.run(main())
            least = (
                sum(costs)
                * self.per
                / self.limit
                * (1 + 1 / self.change)
                / 2
                * (1.5 if self.trouble == "shared" else 1)
            )
            return len(self.requests) - accepted, self.rows - accepted, loop.now / least


class EpochClock:
    """A virtual loop's time, with a date."""

    def __init__(self, loop):
        self.monotonic, self.asleep, self.sleep = loop.time, loop.asleep, loop.sleep

    def time(self):
        return EPOCH + self.monotonic()


def paced(limiter):
    return lambda send, loop: retry_policy(limiter=limiter, clock=EpochClock(loop))(send)


def with_estimates(job):
    return RateLimiter(job.limit, job.per, cost=lambda call: 5 * call.arguments["cost"], used=lambda reply: reply.used)


def outage(**options):
    """A call a second to a service that dies for ten minutes. Returns its attempts a call, and if calls recover."""
    attempts = 0

    async def send():
        nonlocal attempts
        attempts += (dead := 300 <= loop.now < 900)
        return FakeResponse(503 if dead else 200)

    async def main():
        call, calls = retry_policy(clock=loop, **options)(send), []
        for _ in range(1300):
            calls.append(asyncio.create_task(call()))
            await asyncio.sleep(1)
        return (await asyncio.gather(*calls, return_exceptions=True))[-50:]

    ambient._random.seed(0)
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        last = runner.run(main())
    return attempts / 600, all(getattr(response, "status", None) == 200 for response in last)
