"""The real SDKs run a batch against limits on requests and tokens."""

import asyncio

import pytest

from tests.support import models


@pytest.mark.parametrize("name", ["openai", "anthropic"])
@pytest.mark.parametrize("way", [models.by_decorator, models.by_transport])
@pytest.mark.parametrize(("requests", "tokens"), [(30, 20_000), (200, 8000)], ids=["requests bind", "tokens bind"])
def test_a_batch(name, way, requests, tokens, fake_clock):
    async def batch():
        ask = way(name, vendor)
        return [(await ask(row)).usage.output_tokens for row in rows]

    rows = models.some_rows(120)
    with models.Vendor(fake_clock.time, requests, tokens, per=60) as vendor:
        assert (asyncio.run(batch()), vendor.throttled) == (rows, 0)
    assert fake_clock.monotonic() <= 1.2 * vendor.least_time(rows)
