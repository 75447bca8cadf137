"""A bulk job against a server with a quota, in virtual time."""

import asyncio
import math
import random
from dataclasses import dataclass, field

from retry_policy import retry_policy
from retry_policy._runtime.ambient import ambient
from retry_policy.testing import FakeResponse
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
    requests: list = field(default_factory=list, repr=False)  # (arrival, whether it was accepted)

    def run(self, decorate):
        """`decorate(send, loop)` wraps the function that sends one row. Returns 429s, lost rows and relative time."""
        dice, accepted = random.Random(self.seed), 0
        quota = self.kind(self.limit, self.per, dice.random())
        ambient._random.seed(self.seed), random.seed(self.seed)

        async def send():
            nonlocal accepted
            latency = dice.uniform(0.04, 0.12)
            await asyncio.sleep(outward := latency * dice.uniform(0.25, 0.75))
            wait = quota.admit(loop.now)
            self.requests.append((loop.now, not wait))
            accepted += not wait
            if accepted == self.rows // 2:
                quota.limit = int(self.limit * self.change)
            await asyncio.sleep(latency - outward)
            return FakeResponse(
                429 if wait else 200, {"Retry-After": str(math.ceil(wait))} if wait and self.hints else {}
            )

        async def main():
            rows, call = iter(range(self.rows)), decorate(send, loop)

            async def worker():
                for _ in rows:
                    await call()

            await asyncio.gather(*(worker() for _ in range(self.workers)))

        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            loop = runner.get_loop()
            runner.run(main())
            least = self.rows * self.per / self.limit * (1 + 1 / self.change) / 2
            return len(self.requests) - accepted, self.rows - accepted, loop.now / least


def paced(limiter):
    return lambda send, loop: retry_policy(limiter=limiter, clock=loop)(send)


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
