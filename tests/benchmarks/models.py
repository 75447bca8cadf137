"""A batch through the real openai and anthropic SDKs, in real time. token-throttle needs Python 3.12."""

import asyncio
import contextlib
import logging
import time

import token_throttle

from tests.benchmarks.measure import table
from tests.support import models

ROWS = models.some_rows(400)


def with_token_throttle(name, vendor):
    quotas = [
        token_throttle.Quota(metric=unit, limit=each.limit, per_seconds=vendor.per)
        for unit, each in vendor.quotas.items()
    ]
    settings = token_throttle.PerModelConfig(quotas=token_throttle.UsageQuotas(quotas))
    limiter, ask = (
        token_throttle.RateLimiter(settings, backend=token_throttle.MemoryBackendBuilder()),
        models.sdk(name, vendor),
    )

    async def limited(row):
        async with limiter.reserve({"requests": 1, "tokens": models.MOST_TOKENS}, model="m") as reservation:
            reservation.set_actual_usage({"requests": 1, "tokens": (await ask(row)).usage.output_tokens})

    return limited


WAYS = {
    "decorator, with `used=`": models.by_decorator,
    "transport, with headers alone": models.by_transport,
    "token-throttle": with_token_throttle,
    "the SDK's own retries": lambda name, vendor: models.sdk(name, vendor, max_retries=2),
}


async def batch(name, way):
    async def worker():
        for row in rows:
            with contextlib.suppress(models.openai.RateLimitError, models.anthropic.RateLimitError):
                done.append(await ask(row))

    with models.Vendor(time.time, requests=100, tokens=16_000, per=10) as vendor:
        ask, rows, done, start = WAYS[way](name, vendor), iter(ROWS), [], time.monotonic()
        await asyncio.gather(*(worker() for _ in range(20)))
        took = time.monotonic() - start
        await asyncio.sleep(max(70 - took, 0))  # closing a server blocks the loop that the others share
    return f"{name}, {way}", vendor.throttled, len(ROWS) - len(done), f"{took / vendor.least_time(ROWS):.2f}x"


async def main():
    rows = await asyncio.gather(*(batch(name, way) for name in ("openai", "anthropic") for way in WAYS))
    table(["SDK, and what paces it", "429s", "Rows lost", "Time"], rows)


if __name__ == "__main__":
    logging.disable()
    asyncio.run(main())
